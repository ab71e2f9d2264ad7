"""Conversations as coding agents hold them."""

from __future__ import annotations

import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import MODELS, Daemon

Messages = list[dict[str, Any]]

KINDS = ["llama", "qwen4_exp"]
"""Attention alone, and with recurrent layers."""
TEMPLATE = MODELS.parent / "templates/xml.jinja"
SLACK = 64
"""What a hit may lack: a page, and the opening of the answer."""
READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": READ}]


@dataclass
class Answer:
    prompt: int
    cached: int
    scores: list[tuple[str, float]]
    message: dict[str, Any]


def long_model(family: str, place: Path) -> Path:
    folder = Path(shutil.copytree(MODELS / family, place / family, ignore=shutil.ignore_patterns("*.gguf")))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 1 << 18
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def text(tokens: int, seed: object) -> str:
    """The tiny tokenizer merges none of these."""
    return "".join(random.Random(str(seed)).choices("BCDFGJKLMPQVWXZ0123456789", k=tokens))


def opening(tokens: int, seed: object = 0, write: Callable[[int, object], str] = text) -> Messages:
    system = {"role": "system", "content": write(tokens // 2, (seed, "system"))}
    return [system, {"role": "user", "content": write(tokens // 2, (seed, "user"))}]


def next_turn(messages: Messages, tokens: int = 50) -> Messages:
    answer = {"role": "assistant", "content": text(10, len(messages))}
    return [*messages, answer, {"role": "user", "content": text(tokens, len(messages))}]


def tool_step(messages: Messages, result: str) -> Messages:
    name = f"call{len(messages)}"
    call = {"id": name, "type": "function", "function": {"name": "read", "arguments": json.dumps({"path": name})}}
    step = {"role": "assistant", "content": "", "reasoning_content": text(20, name), "tool_calls": [call]}
    return [*messages, step, {"role": "tool", "tool_call_id": name, "content": result}]


def ask(daemon: Daemon, messages: Messages, headers: dict[str, str] | None = None, **more: Any) -> Answer:
    body = {"messages": messages, "temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True, **more}
    reply = daemon.post("/v1/chat/completions", {**body, "return_tokens_as_token_ids": True}, headers)
    assert reply.status == 200, reply.text
    [choice] = reply.json()["choices"]
    usage = reply.json()["usage"]
    scores = [(entry["token"], entry["logprob"]) for entry in choice["logprobs"]["content"]]
    return Answer(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], scores, choice["message"])


def tiers(daemon: Daemon) -> dict[str, Any]:
    """As of the latest heartbeat."""
    engine = daemon.status()["engine"]
    return dict(engine["prefix_cache"]) if engine else {}


def stop(daemon: Daemon) -> None:
    daemon.process.terminate()
    assert daemon.exits() == 0
