"""Whole models on the GPU: tiny ones against transformers, and generated ones against the CPU.

Rounding activations to int8 is chaotic: one different code soon changes many, and moves a log-probability as far as
losing a minor tensor does. So the tight comparisons avoid that, with float weights or with very short prompts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import MODELS, Daemon
from harness.engine import (
    FAMILIES,
    TOLERANCE,
    UNROUNDED,
    Top,
    along,
    cases,
    complete,
    distance,
    error,
    random_tokens,
    tops,
    typical_distance,
)

from .stage import BYPASSES, Settings, record, serve, starting

SMALL = ("--small", "--layers=4")
REAL = ("--layers=4", "--expert-count=24", "--vocab-size=8192")
"""The real sizes, but for two that only make the file large."""


@dataclass(frozen=True)
class Quant:
    experts: str
    kv: str
    noise_limit: float
    """After a long prompt. Rounding alone moves a log-probability by a fifth to three fifths of this."""


QUANTS = {"qwen36": Quant("Q4_K", "f16", 0.15), "flash-next": Quant("IQ3_S", "int8", 0.08)}
SHORT_LIMIT = 2e-4

Check = Callable[[Settings], "Outcome"]


@dataclass(frozen=True)
class Outcome:
    distance: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.distance < self.limit


def long_prompt(settings: Settings, daemon: Daemon) -> list[Top]:
    """Long enough to stream the experts, and for sparse attention to select."""
    return along(daemon, random_tokens(290 if settings.small else 2300), 9)


def short_prompts(daemon: Daemon) -> list[Top]:
    return [tops(complete(daemon, random_tokens(2, seed)))[0] for seed in range(16)]


def closest(a: list[Top], b: list[Top]) -> float:
    """In some short prompts both devices round every activation alike. A fault shows in all."""
    return min(distance(*pair) for pair in zip(a, b, strict=True))


def float_model(settings: Settings, family: str) -> Path:
    return settings.generate(f"{family}-float", family, "--float", *(SMALL if settings.small else REAL))


def quantized_model(settings: Settings, family: str, small: bool) -> Path:
    name = f"{family}-{'small' if small else 'real'}"
    return settings.generate(name, family, f"--experts={QUANTS[family].experts}", *(SMALL if small else REAL))


def on_cpu(model: Path, kv: str, ask: Callable[[Daemon], list[Top]]) -> list[Top]:
    with serve(model, "--device=cpu", f"--kv={kv}") as daemon:
        return ask(daemon)


def on_gpu(settings: Settings, model: Path, kv: str, ask: Callable[[Daemon], list[Top]]) -> list[Top]:
    with serve(model, *settings.gpu_flags, f"--kv={kv}", "--expert-cache=12", "--max-context=4096") as daemon:
        return ask(daemon)


def tiny(family: str, cache: str, settings: Settings) -> Outcome:
    flags = (*settings.gpu_flags, *UNROUNDED, f"--expert-cache={cache}")
    with serve(MODELS / family / "model.gguf", *flags) as daemon, ThreadPoolExecutor() as pool:
        return Outcome(max(pool.map(partial(error, daemon), cases(MODELS / family))), TOLERANCE)


def float_weights(family: str, settings: Settings) -> Outcome:
    model = float_model(settings, family)
    ask = partial(long_prompt, settings)
    return Outcome(typical_distance(on_cpu(model, "f32", ask), on_gpu(settings, model, "f32", ask)), TOLERANCE)


def quantized_short(family: str, settings: Settings) -> Outcome:
    model = quantized_model(settings, family, small=True)
    expected = on_cpu(model, "f32", short_prompts)
    return Outcome(closest(expected, on_gpu(settings, model, "f32", short_prompts)), SHORT_LIMIT)


def quantized_long(family: str, settings: Settings) -> Outcome:
    model = quantized_model(settings, family, settings.small)
    ask = partial(long_prompt, settings)
    quant = QUANTS[family]
    found = typical_distance(on_cpu(model, quant.kv, ask), on_gpu(settings, model, quant.kv, ask))
    return Outcome(found, quant.noise_limit)


def checks(settings: Settings) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for family in ["granitemoe"] if settings.small else FAMILIES:
        found[f"{family} against transformers"] = partial(tiny, family, "6")
    found["qwen3_moe against transformers, all experts cached"] = partial(tiny, "qwen3_moe", "auto")
    for family in ["qwen36"] if settings.small else QUANTS:
        found[f"{family}, quantized, short prompts"] = partial(quantized_short, family)
    family = "qwen36" if settings.small else "flash-next"
    found[f"{family}, float weights, a long prompt"] = partial(float_weights, family)
    found[f"{family}, quantized, a long prompt"] = partial(quantized_long, family)
    return found


def attempt(name: str, check: Check, settings: Settings) -> dict[str, object]:
    starting(name)
    try:
        outcome = check(settings)
    except (AssertionError, OSError) as reason:
        return {"error": str(reason)[-1000:]}
    return dataclasses.asdict(outcome) | {"error": None if outcome.passed else "it is too far off"}


def compare(settings: Settings) -> None:
    failed = []
    for name, check in checks(settings).items():
        result = attempt(name, check, settings)
        record(name, **result)
        if result["error"]:
            failed.append((name, check))
    # Which feature the first failure lies in, if any.
    for name, check in failed[:1]:
        for feature in BYPASSES:
            without = f"{name}, without {feature}"
            record(
                without, **attempt(without, check, dataclasses.replace(settings, bypass=[*settings.bypass, feature]))
            )
