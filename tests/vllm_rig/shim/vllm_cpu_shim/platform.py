import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class ShimPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # x86 insists on triton-cpu (not on PyPI); other CPUs get vLLM's Triton-free runner.
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        # The CPU platform spawns, and then each process spends 10 s on importing vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def import_kernels(cls):
        from . import ops

        ops.install()
