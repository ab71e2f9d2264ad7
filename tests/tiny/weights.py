"""Random weights under their published names, scaled so that a mistake in any layer moves the logits."""

import re
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

Tensors = dict[str, torch.Tensor]

GAINS = {
    "embed_tokens|lm_head|ngram_embedding": 3.0,
    "mix_weight|block_inject": 2.0,
    r"[qk]_proj|mlp\.gate\.|router|shared_expert_gate": 1.5,
}
"""A matrix's deviation is its gain, or 1, over the root of its fan-in."""
GEMMA_GAINS = {"embed_tokens": 0.5, r"model\.norm": 2.0}
FAMILY_GAINS = {
    "gemma3_text": GEMMA_GAINS,
    "gemma4_text": GEMMA_GAINS | {"k_norm": 0.06, r"router\.scale": 6.0, "layer_scalar": 0.8},
    "gpt_oss": {"gate_up_proj$": 4.0, "down_proj$": 0.1},
    "nemotron_h": {"embeddings": 3.0, r"mixer\.gate\.weight": 1.5, "down_proj": 0.4},
    "deepseek_v4": {"^embed|^head": 3.0, r"ffn\.gate\.weight": 1.5, r"ffn\.gate\.bias": 0.3},
}
"""Further factors, so that clamps bite while softmaxes and routers stay undecided."""
NORMS_STORED_MINUS_ONE = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp")
DEEPSEEK_V4_NAMES = {
    r"^model\.": "",
    "^embed_tokens": "embed",
    r"^hc_head\.hc": "hc_head",
    r"\.attn\.norm": ".attn.kv_norm",
}
"""What transformers does not name back."""


def draw(config: Any) -> Tensors:
    shapes = published(config)
    if has_mtp_layer(config):
        shapes |= mtp_layer(config, shapes)
    tensors = {name: random_like(config.model_type, name, shapes[name]) for name in sorted(shapes)}
    for name, table in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]].clone()
    return tensors


def has_mtp_layer(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "mtp_num_hidden_layers", 0))


def published(config: Any) -> Tensors:
    """The tensors as checkpoints name and split them, which is not always as transformers holds them."""
    model = getattr(transformers, config.architectures[0])(config)
    tensors: Tensors = model.state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    # These are published with their experts joined, as transformers holds them.
    if config.model_type not in ("qwen3_5_moe", "qwen4_exp"):
        tensors = revert_weight_conversion(model, tensors)
    for name in [name for name in tensors if name.endswith("ngram_embedding.weight")]:
        for number, shard in enumerate(tensors.pop(name).chunk(config.get_text_config().split_ngram_parts)):
            tensors[name.replace(".weight", f".shard_{number}.weight")] = shard
    if config.model_type == "deepseek_v4":
        for held, stored in DEEPSEEK_V4_NAMES.items():
            tensors = {re.sub(held, stored, name): tensor for name, tensor in tensors.items()}
    if config.model_type == "gpt_oss":
        tensors = {name: tensor.mT if tensor.ndim == 3 else tensor for name, tensor in tensors.items()}
    return tensors


def mtp_layer(config: Any, model: Tensors) -> Tensors:
    """transformers' model classes leave it out. It is shaped like the last layer and the head."""
    text = config.get_text_config()
    last_layer = f"layers.{text.num_hidden_layers - 1}."
    tensors: Tensors = {}
    for name, tensor in model.items():
        inner = name.removeprefix("model.").removeprefix("language_model.")
        if inner.startswith((last_layer, "norm", "hyper")):
            tensors["mtp." + inner.replace(last_layer, "layers.0.")] = tensor

    width = text.hidden_size
    tensors["mtp.pre_fc_norm_embedding.weight"] = torch.empty(width)
    tensors["mtp.pre_fc_norm_hidden.weight"] = torch.empty(width * getattr(text, "hc_count", 1))
    if config.model_type == "qwen4_exp":
        tensors["mtp.fc_embedding.weight"] = torch.empty(width, width)
        tensors["mtp.fc_hidden.weight"] = torch.empty(width, width)
    else:
        tensors["mtp.fc.weight"] = torch.empty(width, 2 * width)
    return tensors


def random_like(model_type: str, name: str, like: torch.Tensor) -> torch.Tensor:
    if not like.is_floating_point():
        return like
    values = torch.randn(like.shape)
    if name.endswith("self_attn.dt_bias"):
        # The channels then remember from one token to hundreds.
        values = -8 * torch.rand(like.shape)
    elif name.endswith("self_attn.A_log"):
        values *= 0.4
    elif name.endswith("A_log"):
        # The heads then remember from one token to hundreds.
        values = torch.linspace(-5.5, 0, len(like))[torch.randperm(len(like))]
    elif name.endswith(("sinks", "attn_sink")):
        values += 3
    elif name.endswith(("_base", "ape")):
        values *= 1.5
    elif name.endswith("e_score_correction_bias"):
        values *= 0.15
    elif name.endswith("bias"):
        values *= 0.5
    elif like.ndim == 1:
        values = norm_weights(model_type, name, values)
    else:
        fan_in = like[0].numel() if "patch_embed" in name else like.shape[-1]
        gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1.0)
        values *= gain / fan_in**0.5
    for pattern, gain in FAMILY_GAINS.get(model_type, {}).items():
        if re.search(pattern, name):
            values *= gain
    if model_type == "gemma3_text" and "norm" in name:
        values -= 1
    return values.bfloat16()


def norm_weights(model_type: str, name: str, noise: torch.Tensor) -> torch.Tensor:
    weights = 1 + 0.25 * noise
    if "hc_norm" in name:
        weights *= 2
    elif re.search(r"\.[qk]_norm", name):
        weights *= 1.4
    if model_type in NORMS_STORED_MINUS_ONE and not re.search(r"linear_attn\.norm|visual", name):
        weights -= 1
    if name == "model.norm.weight":
        # With one sign throughout, a tied head only repeats its input.
        weights *= torch.randn(noise.shape).sign()
    return weights
