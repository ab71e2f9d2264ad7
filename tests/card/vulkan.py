"""The stage that tries Vulkan, beside CUDA if the card has both."""

from __future__ import annotations

import dataclasses
import json
from functools import partial

from harness.engine import run

from . import kernels, parity, speed
from .stage import Ended, Settings, lines_of, record, starting

DECODE_GOAL = 0.8


def compare(cuda: Settings) -> None:
    if cuda.vulkan:
        return record("Vulkan", skipped="the other stages have used it")
    # The two number their cards differently.
    settings = dataclasses.replace(cuda, vulkan=True, card=None)
    starting("opening the GPU")
    try:
        (facts,) = lines_of(settings.lab("cards"))
    except Ended as reason:
        return record("Vulkan", skipped=str(reason))
    if facts["cards"][facts["chosen"]]["kind"] == "software":
        return record("Vulkan", skipped="it has only software")
    record(**facts)

    name = "qwen3_moe against transformers"
    record(name, **parity.attempt(name, partial(parity.tiny, "qwen3_moe", "6"), settings))
    ours = decode_speed(settings)
    record("decode over CUDA's", tokens_per_second=ours, ratio=round(ours / decode_speed(cuda), 2), goal=DECODE_GOAL)
    parts = ["Rows"] if settings.small else kernels.SAMPLE
    kernels.run_cases(settings, "", *(f"--only={part}" for part in parts))


def decode_speed(settings: Settings) -> float:
    flags = ["--depths=0", "--prompt=8", f"--answer={2 if settings.small else 256}", speed.threads_flag()]
    with speed.flash_next(settings, 4) as model:
        starting(f"timing decode with {settings.api}")
        report = json.loads(run("strata", "bench", model, "--json", *flags, *settings.gpu_flags))
    return float(report["results"][0]["decode_tokens_per_second"])
