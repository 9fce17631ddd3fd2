apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        # RoCE needs the NIC's interface in the pod. With Multus, name its network:
        # k8s.v1.cni.cncf.io/networks: roce
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          # Keeps IPC_LOCK without root (see deploy/image/prepare), and runs the pod's `args`. The
          # loader clears LD_LIBRARY_PATH for it, and some clusters mount the driver there.
          command:
            - setpriv-ipc-lock
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - env
            - LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 1
              rdma/rdma_shared_device_a: 1 # as your RDMA device plugin names it
          volumeMounts:
            # With no subPath, which would keep a changed Secret from reaching the pod.
            - {name: secret, mountPath: /etc/kvxfer, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: secret
          secret: {secretName: kvxfer, defaultMode: 0440}
        - name: shm
          emptyDir: {medium: Memory}
