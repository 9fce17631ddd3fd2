apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [decode.yaml, prefill.yaml]
components: [../common]
images:
  - name: kvxfer
    newName: registry.example.com/kvxfer
    newTag: 0.1.0
