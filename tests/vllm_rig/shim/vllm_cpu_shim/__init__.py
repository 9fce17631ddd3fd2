"""Test-only vLLM platform plug-in: runs the official (CUDA) wheel on a CPU."""


def plugin():
    return "vllm_cpu_shim.platform.ShimPlatform"
