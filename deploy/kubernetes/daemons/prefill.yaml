# Sends the reference workload from another node for ten minutes, and fails on any wrong byte.
apiVersion: batch/v1
kind: Job
metadata:
  name: kvxfer-prefill
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {app: kvxfer-prefill}
      annotations:
        prometheus.io/port: "9885"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 30
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: kvxfer-decode}
      containers:
        - name: main
          image: kvxfer
          args:
            - kvxfer
            - prefill
            - --to=kvxfer-decode-0.kvxfer-decode:9882
            - --connect-timeout=600
            - --metrics=0.0.0.0:9885
            - --secret-file=/etc/kvxfer/secret
            - --device=cuda
            - --pattern=scattered
            - --duration=600
            - --linger=30
            - --log-format=json
          ports:
            - {name: metrics, containerPort: 9885}
          resources:
            requests: {cpu: 4, memory: 4Gi}
            limits: {memory: 8Gi}
          startupProbe: # it is healthy once decode has answered
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 330
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
