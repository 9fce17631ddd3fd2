"""The CUDA driver and NVRTC, without torch."""
