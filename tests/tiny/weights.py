"""Random weights under their published names, scaled so that a mistake in any layer moves the logits."""

import re
from typing import Any

import torch
import transformers

Tensors = dict[str, torch.Tensor]

GAINS = {
    "embed_tokens|lm_head|ngram_embedding": 3.0,
    "mix_weight|block_inject": 2.0,
    r"[qk]_proj|mlp\.gate\.|router|shared_expert_gate": 1.5,
}
"""A matrix's deviation is its gain, or 1, over the root of its fan-in."""
NORMS_STORED_MINUS_ONE = ("qwen3_5_moe", "qwen4_exp")
GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.": "router.layer.",
}


def draw(config: Any) -> Tensors:
    shapes = published(config)
    if has_mtp_layer(config):
        shapes |= mtp_layer(config, shapes)
    return {name: random_like(config.model_type, name, shapes[name]) for name in sorted(shapes)}


def has_mtp_layer(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "mtp_num_hidden_layers", 0))


def published(config: Any) -> Tensors:
    """The tensors as checkpoints name and split them, which is not always as transformers holds them."""
    model = getattr(transformers, config.architectures[0])(config)
    tensors: Tensors = {}
    for name, tensor in model.state_dict().items():
        if config.model_type == "granitemoe":
            for held, stored in GRANITE_NAMES.items():
                name = name.replace(held, stored)
        if config.model_type == "qwen3_moe" and ".experts." in name:
            tensors |= each_expert(name, tensor)
        elif name.endswith("ngram_embedding.weight"):
            for number, shard in enumerate(tensor.chunk(config.get_text_config().split_ngram_parts)):
                tensors[name.replace(".weight", f".shard_{number}.weight")] = shard
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[name] = tensor
    return tensors


def each_expert(name: str, fused: torch.Tensor) -> Tensors:
    stem, _, projections = name.removesuffix("_proj").rpartition(".")
    names = projections.split("_")
    tensors: Tensors = {}
    for projection, stack in zip(names, fused.chunk(len(names), dim=1), strict=True):
        for number, expert in enumerate(stack):
            tensors[f"{stem}.{number}.{projection}_proj.weight"] = expert
    return tensors


def mtp_layer(config: Any, model: Tensors) -> Tensors:
    """transformers' model classes leave it out. It is shaped like the last layer and the head."""
    text = config.get_text_config()
    last_layer = f"layers.{text.num_hidden_layers - 1}."
    tensors: Tensors = {}
    for name, tensor in model.items():
        inner = name.removeprefix("model.language_model.")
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
    if name.endswith("A_log"):
        # The heads then remember from one token to hundreds.
        values = torch.linspace(-5.5, 0, len(like))[torch.randperm(len(like))]
    elif name.endswith("bias"):
        values *= 0.5
    elif like.ndim == 1:
        values = norm_weights(model_type, name, values)
    else:
        fan_in = like[0].numel() if "patch_embed" in name else like.shape[-1]
        gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1.0)
        values *= gain / fan_in**0.5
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
