apiVersion: v1
kind: Service
metadata:
  name: kvxfer-decode
spec:
  clusterIP: None # a link and its data streams must reach the same pod
  selector: {app: kvxfer-decode}
  ports:
    - {name: control, port: 9882}
    - {name: data, port: 9881}
    - {name: metrics, port: 9884}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvxfer-decode
spec:
  serviceName: kvxfer-decode
  selector:
    matchLabels: {app: kvxfer-decode}
  template:
    metadata:
      labels: {app: kvxfer-decode}
      annotations:
        prometheus.io/port: "9884"
    spec:
      terminationGracePeriodSeconds: 30 # longer than --drain-timeout
      containers:
        - name: main
          image: kvxfer
          args:
            - kvxfer
            - decode
            - --listen=0.0.0.0:9882
            - --data-port=9881
            - --metrics=0.0.0.0:9884
            - --secret-file=/etc/kvxfer/secret
            - --device=cuda
            - --pool-size=8GiB
            - --log-format=json
          ports:
            - {name: control, containerPort: 9882}
            - {name: data, containerPort: 9881}
            - {name: metrics, containerPort: 9884}
          resources:
            requests: {cpu: 4, memory: 4Gi}
            limits: {memory: 8Gi}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
