"""A model's log-probabilities through the daemon, and what they are compared with."""

from __future__ import annotations

import json
import random
import subprocess
from pathlib import Path
from typing import Any

from .daemon import BIN, MODELS, Daemon

FAMILIES = sorted(folder.name for folder in MODELS.iterdir())
UNROUNDED = ("--kv", "f32", "--activations", "f32")
TOLERANCE = 2e-3
"""Rounding moves a tiny model's log-probabilities by under 1e-4, and a mistake in any layer by more than 0.2."""

Top = dict[str, float]


def run(program: str, *words: object, env: dict[str, str] | None = None) -> str:
    done = subprocess.run([BIN / program, *map(str, words)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ram_limit(model: Path, share: float) -> str:
    """The flag that leaves room for about this share of the experts."""
    facts = json.loads(run("strata", "inspect", model, "--json"))
    return f"--ram-limit={int(facts['least_memory_bytes'] - facts['kv_bytes'] + share * facts['expert_bytes'])}B"


def resident_kib(daemon: Daemon) -> int:
    return int(Path(f"/proc/{daemon.starts()[0]}/status").read_text().split("RssAnon:")[1].split()[0])


def complete(daemon: Daemon, prompt: list[int], tokens: int = 1, **more: Any) -> dict[str, Any]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    reply = daemon.post("/v1/completions", {**body, "return_tokens_as_token_ids": True, **more})
    assert reply.status == 200, reply.text
    return dict(reply.json())


def tops(completion: dict[str, Any]) -> list[Top]:
    """The five likeliest tokens at each step."""
    steps = completion["choices"][0]["logprobs"]["top_logprobs"]
    return [{token.removeprefix("token_id:"): value for token, value in top.items()} for top in steps]


def chosen(completion: dict[str, Any]) -> list[int]:
    return [int(token.removeprefix("token_id:")) for token in completion["choices"][0]["logprobs"]["tokens"]]


def distance(a: Top, b: Top) -> float:
    """A token that one side lacks counts as that side's last, so a near tie for last place costs little."""
    return max(abs(a.get(token, min(a.values())) - b.get(token, min(b.values()))) for token in a | b)


def cases(folder: Path) -> list[dict[str, Any]]:
    """Prompts, with the greedy answers and the log-probabilities that transformers gives."""
    return list(json.loads((folder / "reference.json").read_text())["cases"])


def error(daemon: Daemon, case: dict[str, Any]) -> float:
    found = tops(complete(daemon, case["prompt"], len(case["tokens"])))
    return max(distance(*pair) for pair in zip(found, case["top"], strict=True))


def parity(daemon: Daemon, folder: Path) -> float:
    return max(error(daemon, case) for case in cases(folder))


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(370), k=count)


def along(daemon: Daemon, prompt: list[int], steps: int) -> list[Top]:
    """What follows each of the prompt's last few prefixes. The prefix cache makes all but the first a decode step."""
    return [tops(complete(daemon, prompt[: len(prompt) - back]))[0] for back in reversed(range(steps))]


def typical_distance(a: list[Top], b: list[Top]) -> float:
    """The median, because a near tie between two experts can move a single step a long way."""
    return sorted(distance(*pair) for pair in zip(a, b, strict=True))[len(a) // 2]
