"""A question with images, in each API."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import Daemon
from harness.asking import CHAT, MESSAGES, RESPONSES
from harness.daemon import Reply

from .pictures import STEPS, Part, mosaic, saved

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())

Said = str | bytes | dict[str, Any]
"""A text, an image file, or a part as it is sent."""


def part(route: str, said: Said) -> dict[str, Any]:
    if isinstance(said, dict):
        return said
    if isinstance(said, str):
        return {"type": "input_text" if route == RESPONSES else "text", "text": said}
    data = base64.b64encode(said).decode()
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    url = f"data:image/png;base64,{data}"
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


def user(route: str, *said: Said) -> dict[str, Any]:
    return {"role": "user", "content": [part(route, each) for each in said]}


def send(daemon: Daemon, route: str, messages: list[Any], tokens: int = STEPS, **more: Any) -> Reply:
    body = {"input" if route == RESPONSES else "messages": messages, "max_tokens": tokens, "temperature": 0}
    return daemon.post(route, body | more)


def scored(daemon: Daemon, *messages: Any) -> tuple[dict[str, Any], list[float]]:
    """The usage, and the five highest log-probabilities of each step."""
    reply = send(daemon, CHAT, list(messages), logprobs=True, top_logprobs=5, ignore_eos=True)
    assert reply.status == 200, reply.text
    steps = reply.json()["choices"][0]["logprobs"]["content"]
    return reply.json()["usage"], [top["logprob"] for step in steps for top in step["top_logprobs"]]


def distance(a: Sequence[float], b: Sequence[float]) -> float:
    return max(abs(x - y) for x, y in zip(a, b, strict=True))


def parity(daemon: Daemon, model: str, cases: list[list[Part]]) -> float:
    """The largest distance from transformers."""
    distances = []
    for parts, expected in zip(cases, REFERENCE[model], strict=True):
        said = (each if isinstance(each, str) else saved(mosaic(each)) for each in parts)
        usage, found = scored(daemon, user(CHAT, *said))
        assert usage["prompt_tokens"] == expected["prompt_tokens"]
        distances.append(distance(found, [value for step in expected["top"] for value in step]))
    return max(distances)
