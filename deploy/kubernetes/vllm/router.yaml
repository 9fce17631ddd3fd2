apiVersion: v1
kind: Service
metadata:
  name: vllm-router
spec:
  selector: {app: vllm-router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-router
spec:
  selector:
    matchLabels: {app: vllm-router}
  template:
    metadata:
      labels: {app: vllm-router}
    spec:
      containers:
        - name: main
          image: kvxfer-vllm
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --worker-startup-timeout-secs=1800
            # Repeat these for each replica.
            - --prefill
            - http://vllm-prefill-0.vllm-prefill:8000
            - --decode
            - http://vllm-decode-0.vllm-decode:8000
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 1, memory: 1Gi}
            limits: {memory: 4Gi}
          startupProbe: # it listens once the engines are up
            tcpSocket: {port: http}
            failureThreshold: 186
          livenessProbe: # not /health, which is also the engines' health
            tcpSocket: {port: http}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
