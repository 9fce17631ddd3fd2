# Added to compose.yaml, this puts both pools on a GPU. It needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  environment:
    KVXFER_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  decode: *gpu
  prefill: *gpu
