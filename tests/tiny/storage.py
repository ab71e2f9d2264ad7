"""Weights in the number formats that their families are published in."""

import re
from typing import Any

import torch

from .weights import Tensors

MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LARGEST_FP8 = 448
IN_FP8 = {
    "minimax_m2": r"(_proj|\.w\d)\.weight",
    "deepseek_v4": r"\.(wq_.|wo_.|attn\.wkv|shared_experts\.w.)\.",
}


def store(config: Any, weights: Tensors) -> Tensors:
    tensors: Tensors = {}
    for name, values in weights.items():
        stem = name.removesuffix(".weight")
        if config.model_type == "gpt_oss" and values.ndim == 3:
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = mxfp4(values)
        elif config.model_type == "deepseek_v4" and ".experts." in name:
            blocks, exponents = mxfp4(values)
            tensors[name] = blocks.flatten(1).view(torch.int8)
            tensors[f"{stem}.scale"] = exponents.view(torch.float8_e8m0fnu)
        elif config.model_type in IN_FP8 and re.search(IN_FP8[config.model_type], name):
            tensors[name], scales = fp8(values, config.quantization_config["weight_block_size"][0])
            if config.quantization_config.get("scale_fmt") == "ue8m0":
                tensors[f"{stem}.scale"] = scales.to(torch.float8_e8m0fnu)
            else:
                tensors[f"{name}_scale_inv"] = scales
        else:
            tensors[name] = values
    return tensors


def mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """16 bytes for each block of 32 values, and its biased exponent."""
    blocks = values.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / MXFP4_VALUES.max()).log2().round()
    scaled = blocks / exponents.exp2().unsqueeze(-1)
    codes = (scaled.unsqueeze(-1) - MXFP4_VALUES).abs().argmin(-1).byte()
    return codes[..., 0::2] + 16 * codes[..., 1::2], (exponents + 127).byte()


def fp8(values: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales are powers of two, so that BF16 holds the products. They differ, so that a wrong one shows."""
    rows, cols = values.shape
    least = (values.float().abs().max() / LARGEST_FP8).log2().ceil()
    scales = (least + torch.randint(4, (-(-rows // tile), -(-cols // tile)))).exp2()
    divisors = scales.kron(torch.ones(tile, tile))[:rows, :cols]
    return (values / divisors).to(torch.float8_e4m3fn), scales
