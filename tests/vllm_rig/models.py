"""Writes tiny random models and adapters. It runs in vLLM's environment: KIND SEED FOLDER."""

import safetensors.torch
import torch
import transformers

from tests.engine_rig.models import SMALL, TEMPLATE, tokenizer, write
from tests.engine_rig.models import adapter as adapter
from tests.engine_rig.models import vision as vision


def dense(folder):
    transformers.MistralForCausalLM(
        transformers.MistralConfig(**SMALL, sliding_window=None)
    ).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def window(folder):
    kinds = ["sliding_attention", "full_attention"] * 2
    config = transformers.Gemma3TextConfig(**SMALL, sliding_window=128, layer_types=kinds)
    transformers.Gemma3ForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def shrunken(folder, kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **SMALL | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def one_head(folder):
    shrunken(folder, "mistral", num_key_value_heads=1, sliding_window=None)


def qwen3_next(folder):
    keys = {"linear_num_key_heads": 2, "linear_key_head_dim": 64}
    values = {"linear_num_value_heads": 4, "linear_value_head_dim": 64}
    shrunken(folder, "qwen3_next", mlp_only_layers=[0, 1, 2, 3], **keys, **values)


def nemotron_h(folder):
    """With one group, two ranks hold copies of two of the convolution's three parts."""
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 1}
    shrunken(folder, "nemotron_h", hybrid_override_pattern="M*M-", **mamba)


def gemma4(folder):
    """It has one KV head, which is wider in full attention, and layers that share a cache."""
    shrunken(
        folder,
        "gemma4_text",
        num_key_value_heads=1,
        global_head_dim=128,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=512,
        hidden_size_per_layer_input=32,
        sliding_window=48,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )


def mimo_v2(folder):
    """K is wider than V, and windows have more heads. vLLM reads the makers' own names."""
    config = transformers.AutoConfig.for_model(
        "mimo_v2_flash",
        **SMALL | {"head_dim": 96, "num_key_value_heads": 1},
        architectures=["MiMoV2FlashForCausalLM"],
        v_head_dim=64,
        swa_head_dim=96,
        swa_v_head_dim=64,
        swa_num_attention_heads=4,
        swa_num_key_value_heads=2,
        sliding_window=48,
        sliding_window_size=48,
        layer_types=["full_attention", "sliding_attention"] * 2,
        hybrid_layer_pattern=[0, 1] * 2,
        layernorm_epsilon=1e-5,
    )
    shapes = {"model.embed_tokens": (512, 128), "lm_head": (512, 128), "model.norm": (128,)}
    for layer, heads in enumerate([1, 2] * 2):
        own = {f"mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
        own |= {f"{name}_layernorm": (128,) for name in ("input", "post_attention")}
        outputs = {"q": 4 * 96, "k": heads * 96, "v": heads * 64}
        own |= {f"self_attn.{name}_proj": (size, 128) for name, size in outputs.items()}
        own |= {"self_attn.o_proj": (128, 4 * 64)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    weights = {
        f"{name}.weight": 0.1 * torch.randn(shape) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def mrope(folder):
    """Qwen2-VL, whose positions trail the tokens after an image. It needs torchvision."""
    names = ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|image_pad|>"]
    template = TEMPLATE.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2VLConfig(
        text_config=SMALL | {"hidden_size": 256, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 64,
            "num_heads": 1,
            "hidden_size": 256,
        },
        vision_start_token_id=508,
        vision_end_token_id=509,
        video_token_id=510,
        image_token_id=511,
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    sizes = {"min_pixels": 224 * 224, "max_pixels": 224 * 224}
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer(names, image_token=names[3], video_token=names[2], first=names[0], last=names[1]),
        transformers.Qwen2VLVideoProcessor(**sizes),
        template,
    ).save_pretrained(folder)


if __name__ == "__main__":
    write(globals())
