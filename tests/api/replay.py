"""A daemon whose model says what a test tells it to, and that shows the test its prompt."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import MODELS, Daemon

XML_TEMPLATE = MODELS.parent / "templates/xml.jinja"
TAGS = {380: "<think>", 381: "</think>", 382: "<tool_call>", 383: "</tool_call>"}
IM_END = 379


def edit_json(path: Path, change: Callable[[Any], object]) -> None:
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def copy_model(folder: Path) -> Path:
    """The tiny llama, with Qwen's tags for reasoning and calls as its last four tokens."""

    def rename(tokenizer: Any) -> None:
        for token in tokenizer["added_tokens"]:
            token |= {"content": TAGS[token["id"]], "special": False} if token["id"] in TAGS else {}

    model = Path(shutil.copytree(MODELS / "llama", folder / "model", ignore=shutil.ignore_patterns("*.gguf")))
    edit_json(model / "tokenizer.json", rename)
    return model


class Replay:
    def __init__(self, daemon: Daemon):
        self.daemon = daemon
        self.url = daemon.url
        self.post = daemon.post

    def tokenize(self, text: str) -> list[int]:
        return list(self.post("/tokenize", {"content": text}).json()["tokens"])

    def says(self, text: str, **script: Any) -> None:
        self.daemon.script(tokens=[*self.tokenize(text), IM_END], **script)

    def job(self, route: str | None = None, body: Any = None) -> dict[str, Any]:
        """The engine's job for this request, or else the latest."""
        if route:
            reply = self.post(route, body)
            assert reply.status == 200, reply.text
            assert reply.text
        return self.daemon.jobs()[-1]

    def prompt(self, route: str | None = None, body: Any = None) -> str:
        return str(self.post("/detokenize", {"tokens": self.job(route, body)["prompt"]}).json()["content"])
