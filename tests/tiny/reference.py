"""Greedy answers and their log-probabilities, from transformers in float32."""

import json
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from harness.engine import random_tokens

from .tokenizer import END_OF_TEXT

Case = dict[str, Any]

YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
LONG_SETTINGS = {"max_position_embeddings": 16384, "indexer_budget": 256}
LONG_TOKENS = 8300


class NearTies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Finds the positions at which rounding could change a choice of experts or of key blocks."""

    def __init__(self) -> None:
        self.positions: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # Not the best experts within each group, which only give that group its score.
        if function in (torch.topk, torch.Tensor.topk) and (args[0].ndim == 2 or len(args[0]) == 1):
            self.look_at(args[0].flatten(0, -2), result[0].shape[-1])
        return result

    def look_at(self, scores: torch.Tensor, top_k: int) -> None:
        if top_k == scores.shape[-1]:
            return
        best = scores.topk(top_k + 1).values
        is_near = best[:, top_k - 1] - best[:, top_k] <= 3e-4 * best[:, 0].abs()
        self.positions += (is_near & best[:, top_k].isfinite()).nonzero().flatten().tolist()


def load(folder: Path, **settings: Any) -> Any:
    stored = json.loads((folder / "config.json").read_text())
    stored.get("text_config", stored).update(settings)
    config = transformers.AutoConfig.for_model(**stored)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    model, problems = getattr(transformers, config.architectures[0]).from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(problems.values()), problems
    return model.float()


def likeliest(logits: torch.Tensor) -> dict[int, float]:
    top = logits.log_softmax(-1).topk(5)
    return {token: round(value, 6) for token, value in zip(top.indices.tolist(), top.values.tolist(), strict=True)}


def answer(model: Any, prompt: list[int], steps: int) -> tuple[Case, list[int]]:
    """Also returns the positions at which a right engine could still go another way."""
    case: Case = {"prompt": prompt, "tokens": [], "top": []}
    doubtful = []
    for _ in range(steps):
        tokens = prompt + case["tokens"]
        with torch.no_grad(), NearTies() as ties:
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]
        top = likeliest(logits)
        case["tokens"].append(next(iter(top)))
        case["top"].append(top)
        logprobs = list(top.values())
        doubtful += ties.positions
        if logprobs[0] - logprobs[1] < 0.02 or case["tokens"][-1] >= END_OF_TEXT:
            doubtful.append(len(tokens) - 1)
    return case, doubtful


def sure_case(model: Any, prompt: list[int], random: Random) -> Case:
    """Redraws tokens until the answer has no doubtful position."""
    while True:
        case, doubtful = answer(model, prompt, 1)
        if not doubtful:
            case, doubtful = answer(model, prompt, 16)
        if not doubtful:
            return case
        first = min(*doubtful, len(prompt) - 1)
        places = [place for place in range(max(first - 2, 0), first + 1) if prompt[place] != END_OF_TEXT]
        prompt[random.choice(places)] = random.randrange(END_OF_TEXT)


def draw_prompt(length: int, random: Random) -> list[int]:
    prompt = [random.randrange(END_OF_TEXT) for _ in range(length)]
    # N-gram embeddings start afresh after this token.
    for place in range(length - 2, 4, -17):
        prompt[place] = END_OF_TEXT
    return prompt


def record(folder: Path, random: Random) -> dict[str, Any]:
    """Prompts that the folder already has are kept, since tests count on their lengths."""
    file = folder / "reference.json"
    if file.exists():
        prompts = [case["prompt"] for case in json.loads(file.read_text())["cases"]]
    else:
        prompts = [draw_prompt(length, random) for length in (5, 41, 301)]
    model = load(folder)
    return {"cases": [sure_case(model, prompt, random) for prompt in prompts]}


def record_yarn(folder: Path, prompt: list[int]) -> Case:
    case, _ = answer(load(folder, rope_parameters=dict(YARN)), prompt, 8)
    return {"rope_parameters": YARN} | case


def record_scalar(folder: Path, prompt: list[int]) -> Case:
    """A scale of the scores that does not follow from the heads' size."""
    settings = {"query_pre_attn_scalar": 12}
    case, _ = answer(load(folder, **settings), prompt, 8)
    return {"settings": settings} | case


def record_long(folder: Path) -> Case:
    """What follows each of the last prefixes of one long prompt, which the test draws again."""
    prompt = random_tokens(LONG_TOKENS)
    with torch.no_grad():
        output = load(folder, **LONG_SETTINGS)(input_ids=torch.tensor([prompt]), use_cache=False, logits_to_keep=9)
    return {"settings": LONG_SETTINGS, "length": LONG_TOKENS, "top": [likeliest(row) for row in output.logits[0]]}
