apiVersion: v1
kind: Service
metadata:
  name: vllm-prefill
spec:
  clusterIP: None # the router names each pod
  selector: {app: vllm-prefill}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm-prefill
spec:
  serviceName: vllm-prefill
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: vllm-prefill}
  template:
    metadata:
      labels: {app: vllm-prefill}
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
                "kv_role": "kv_producer",
                "kv_connector_extra_config": {
                  "host": "0.0.0.0",
                  "bootstrap_port": 8998,
                  "network": {"advertise": "$(POD).vllm-prefill"},
                  "secret_file": "/etc/kvxfer/secret"
                }
              }
          envFrom:
            - configMapRef: {name: vllm}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 8000}
            - {name: bootstrap, containerPort: 8998}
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
