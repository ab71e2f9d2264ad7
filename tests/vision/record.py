"""Writes reference.json: what transformers, in float32, makes of the conversations in pictures.py.

Needs torch, transformers 5.27 and pillow. Run it from tests/ as `python -m vision.record`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from .pictures import QWEN_CASES, SMOLVLM, SMOLVLM_CASES, STEPS, Part, mosaic

HERE = Path(__file__).parent
PAD = "<|image_pad|>"


class NoTies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Fails on a choice of experts or key blocks that rounding could flip. Reword such a case."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function in (torch.topk, torch.Tensor.topk) and (k := result[0].shape[-1]) < arguments[0].shape[-1]:
            best = arguments[0].flatten(0, -2).topk(k + 1).values
            assert not ((best[:, k - 1] - best[:, k] <= 1e-4 * best[:, 0].abs()) & best[:, k].isfinite()).any()
        return result


def answer(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    found = model.generate(
        **inputs,
        max_new_tokens=STEPS,
        do_sample=False,
        eos_token_id=-1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tops = [logits[0].log_softmax(-1).sort(descending=True).values[:5].tolist() for logits in found.logits]
    return {"prompt_tokens": inputs["input_ids"].shape[1], "top": [[round(x, 6) for x in top] for top in tops]}


def qwen(folder: Path, model: Any, parts: list[Part]) -> dict[str, Any]:
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    pixels = processor([mosaic(part) for part in parts if isinstance(part, tuple)], return_tensors="pt")
    counts = iter((pixels["image_grid_thw"].prod(-1) // 4).tolist())
    texts = (part if isinstance(part, str) else f"<|vision_start|>{PAD * next(counts)}<|vision_end|>" for part in parts)
    messages = [{"role": "user", "content": "".join(texts)}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return answer(model, {**pixels, "input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).int()})


def smolvlm(model: Any, parts: list[Part]) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [mosaic(part) for part in parts if isinstance(part, tuple)]
    return answer(model, processor(text=text, images=images, return_tensors="pt"))


def load(name: str | Path) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


def main() -> None:
    cases = {}
    for family in ["qwen3_5", "qwen3_5_moe", "qwen4_exp"]:
        folder = HERE.parent / "fixtures/models" / family
        model = load(folder)
        with NoTies():
            cases[family] = [qwen(folder, model, parts) for parts in QWEN_CASES]
    cases["smolvlm"] = [smolvlm(load(SMOLVLM), parts) for parts in SMOLVLM_CASES]
    (HERE / "reference.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
