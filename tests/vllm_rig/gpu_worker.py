"""A GPU worker whose public methods are for `POST /collective_rpc`."""

import torch

from kvxfer.bench.ttft import made_up


class Worker(made_up.Worker):
    def load_model(self, *args, **kwargs):
        """An fp8 cache gets scales, as from a calibrated checkpoint."""
        super().load_model(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        for number, layer in enumerate(layers if self.cache_config.cache_dtype == "fp8" else ()):
            for part, scale in (("k", 0.0371 + number / 97), ("v", 0.0293 + number / 89)):
                tensor = getattr(layer, f"_{part}_scale").fill_(scale)
                setattr(layer, f"_{part}_scale_float", tensor.item())

    def describe(self):
        config = self.vllm_config
        layer = next(iter(self.model_runner.kv_caches_by_layer))
        attention = config.compilation_config.static_forward_context[layer]
        return {
            "backend": attention.get_attn_backend().get_name(),
            "graphs": config.compilation_config.cudagraph_mode.name,
            "asynchronous": config.scheduler_config.async_scheduling,
            "extensible": config.cache_config.enable_extensible_kv_cache,
            "block_size": config.cache_config.block_size,
        }

    @torch.inference_mode()
    def spoil(self):
        """Clear the middle layer's cache."""
        caches = list(self.model_runner.kv_caches_by_layer.values())
        caches[len(caches) // 2].view(torch.uint8).zero_()
        torch.accelerator.synchronize()
