"""What transformers' MTP layer predicts at each place of a prompt, and what it drafts after it."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from .reference import load
from .weights import Tensors

DRAFTS = 6
NAMES = {
    "layers.0.": "mtp_block.",
    "fc.": "eh_proj.",
    "fc_embedding.": "e_proj.",
    "fc_hidden.": "h_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "post_norm.",
}


def rename(stored: str) -> str:
    name = stored.removeprefix("mtp.")
    for old, new in NAMES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def join_experts(tensors: Tensors, count: int) -> None:
    """Where a checkpoint has tensors for each expert, transformers holds two for all."""
    stem = "mtp.layers.0.mlp.experts"
    if f"{stem}.0.up_proj.weight" not in tensors:
        return
    for joined in "gate_up", "down":
        stacks = []
        for part in joined.split("_"):
            stacks.append(torch.stack([tensors.pop(f"{stem}.{number}.{part}_proj.weight") for number in range(count)]))
        tensors[f"{stem}.{joined}_proj"] = torch.cat(stacks, dim=1)


def record(folder: Path, prompt: list[int]) -> dict[str, Any]:
    model = load(folder)
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    config.mtp_layer_types = config.layer_types[-1:]
    mtp = MtpModel(model, 1).eval()
    stored = load_file(folder / "model.safetensors")
    join_experts(stored, getattr(config, "num_experts", 0))
    mtp.layers[0].load_state_dict({rename(name): stored[name] for name in stored if name.startswith("mtp.")})

    decoder = model.get_decoder()
    streams: list[torch.Tensor] = []
    has_streams = hasattr(config, "hc_count")
    for layer in decoder.layers[-1], mtp.layers[0].mtp_block:
        layer.register_forward_hook(lambda _, __, output: streams.append(output))
    tokens = torch.tensor([prompt])
    with torch.inference_mode():
        normed = decoder(tokens[:, :-1]).last_hidden_state
        # With several residual streams, the layer takes them before they are mixed.
        hidden = streams[0] if has_streams else normed
        following = tokens[:, 1:]
        steps = []
        # Each draft goes on from the layer's own hidden state, and the token that it has just guessed.
        for _ in range(DRAFTS):
            positions = torch.arange(1, following.shape[1] + 1).unsqueeze(0)
            if "mrope_section" in config.rope_parameters:
                positions = positions.unsqueeze(0)
            output = mtp.forward_layer(0, hidden, positions, None, following)
            steps.append(mtp.shared_head(output)[0])
            hidden = torch.cat([hidden, (streams[-1] if has_streams else output)[:, -1:]], dim=1)
            following = torch.cat([following, steps[-1][-1].argmax().view(1, 1)], dim=1)

    top = steps[0].log_softmax(-1).topk(3)
    rows = []
    for likeliest, logprobs in zip(top.indices.tolist(), top.values.tolist(), strict=True):
        rows.append([[token, round(value, 5)] for token, value in zip(likeliest, logprobs, strict=True)])
    return {"tokens": prompt, "top": rows, "drafts": following[0, -DRAFTS:].tolist()}
