apiVersion: v1
kind: Service
metadata:
  name: vllm-decode
spec:
  clusterIP: None # the router names each pod
  selector: {app: vllm-decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm-decode
spec:
  serviceName: vllm-decode
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: vllm-decode}
  template:
    metadata:
      labels: {app: vllm-decode}
      annotations:
        prometheus.io/port: "8000"
    spec:
      containers:
        - name: main
          image: kvxfer-vllm
          args:
            - vllm
            - serve
            - $(MODEL)
            - --port=8000
            - --kv-transfer-config
            - |
              {
                "kv_connector": "KvxferConnector",
                "kv_connector_module_path": "kvxfer.integrations.vllm",
                "kv_role": "kv_consumer",
                "kv_load_failure_policy": "recompute",
                "kv_connector_extra_config": {
                  "prefill_hosts": ["*.vllm-prefill"],
                  "secret_file": "/etc/kvxfer/secret"
                }
              }
          envFrom:
            - configMapRef: {name: vllm}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits: {memory: 64Gi}
          startupProbe: # half an hour, to fetch and load the model
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
