apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill.yaml, decode.yaml, router.yaml]
components: [../common]
configMapGenerator:
  - name: vllm
    literals: [MODEL=Qwen/Qwen3-8B]
images:
  - name: kvxfer-vllm
    newName: registry.example.com/kvxfer-vllm
    newTag: 0.1.0
