import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

STAND_INS = {
    AttentionBackendEnum.FLASHINFER: "vllm_cpu_shim.attention.FlashInfer",
    AttentionBackendEnum.TRITON_ATTN: "vllm_cpu_shim.attention.Triton",
    AttentionBackendEnum.TRITON_ATTN_DIFFKV: "vllm_cpu_shim.attention.DiffKv",
}
for backend, path in STAND_INS.items():
    register_backend(backend, path)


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
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        stand_in = STAND_INS.get(selected_backend)
        return stand_in or super().get_attn_backend_cls(selected_backend, *args, **kwargs)

    @classmethod
    def import_kernels(cls):
        from . import ops

        ops.install()
