"""Writes tiny random models and adapters. It runs in SGLang's environment: KIND SEED FOLDER."""

import transformers

from tests.engine_rig import models
from tests.engine_rig.models import tokenizer, write

SMALL = models.SMALL | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}

LATENT = SMALL | {
    "num_key_value_heads": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4},  # as a CPU needs
    "first_k_dense_replace": 4,  # no layer has experts
    "moe_layer_freq": 1,
}


def save(folder, config):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def llama(folder):
    save(folder, transformers.LlamaConfig(**SMALL))


def mla(folder):
    save(folder, transformers.DeepseekV3Config(**LATENT))


def window(folder):
    kinds = ["sliding_attention", "full_attention"] * 2
    save(folder, transformers.Gemma3TextConfig(**SMALL, sliding_window=64, layer_types=kinds))


def mamba(folder):
    """Qwen3-Next, whose linear attention has both a convolution's state and a recurrent one."""
    config = transformers.Qwen3NextConfig(
        **SMALL,
        layer_types=["linear_attention", "full_attention"] * 2,
        full_attention_interval=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
    )
    save(folder, config)


def mamba2(folder):
    """Nemotron-H."""
    mixer = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    config = transformers.NemotronHConfig(**SMALL, hybrid_override_pattern="M*M-", **mixer)
    config.mamba_n_groups = 2  # SGLang reads both names
    save(folder, config)


def indexer(folder):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    index = {"index_topk": 64, "index_head_dim": 128, "index_n_heads": 2}
    save(folder, transformers.DeepseekV32Config(**LATENT | sizes, **index))


def adapter(folder):
    """A LoRA adapter for `llama`."""
    models.adapter(folder, "o_proj")


def vision(folder):
    models.vision(folder, SMALL)


if __name__ == "__main__":
    write(globals())
