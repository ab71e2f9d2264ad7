"""What every stage uses. A stage prints a line of JSON for each result, and everything else to stderr."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import BIN, Daemon
from harness.engine import run

BYPASSES = ["graphs", "pinning", "tensor-cores"]
LOAD_SECONDS = 600
"""The stage's own deadline usually comes first."""


@dataclass(frozen=True)
class Settings:
    models: str
    """The folder for generated models, which all stages share."""
    deadline: float = float("inf")
    """On the monotonic clock."""
    small: bool = False
    card: int | None = None
    bypass: list[str] = field(default_factory=list)
    layers: int | None = None
    vulkan: bool = False

    @property
    def api(self) -> str:
        return "Vulkan" if self.vulkan else "CUDA"

    @property
    def bypass_flags(self) -> list[str]:
        return [f"--gpu-bypass={name}" for name in self.bypass]

    @property
    def gpu_flags(self) -> list[str]:
        number = "" if self.card is None else f":{self.card}"
        return [f"--device={self.api.lower()}{number}", *self.bypass_flags]

    def lab(self, *words: object) -> list[str]:
        card = [] if self.card is None else [f"--card={self.card}"]
        api = ["--vulkan"] if self.vulkan else []
        return [str(BIN / "strata-lab"), *map(str, words), *api, *card, *self.bypass_flags]

    def generate(self, name: str, family: str, *flags: str) -> Path:
        """A model of that name is made only once."""
        path = Path(self.models) / f"{name}.gguf"
        if not path.exists():
            starting(f"writing {path.name}")
            run("strata-lab", "generate", family, path, *flags)
        return path


class Ended(Exception):
    """A program has failed, crashed or hung."""


def emit(line: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(line) + "\n")
    sys.stdout.flush()


def starting(what: str) -> None:
    """The report names the latest of these if the stage does not end."""
    emit({"starting": what})


def record(name: str, **fields: Any) -> None:
    """A result with an `error` has failed."""
    emit({"name": name, **fields})


def lines_of(command: list[str], patience: float | None = None) -> Iterator[dict[str, Any]]:
    """What a program prints, as it comes. One that is silent for `patience` seconds counts as hung."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout
    unread = b""
    last_words = ""
    try:
        while True:
            if not select.select([process.stdout], [], [], patience)[0]:
                raise Ended(f"it hung for {patience} s")
            if not (piece := os.read(process.stdout.fileno(), 1 << 16)):
                break
            *lines, unread = (unread + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):
                    yield json.loads(line)
                elif line:
                    last_words = line.decode(errors="replace")
                    print(last_words, file=sys.stderr, flush=True)
        if code := process.wait():
            raise Ended(last_words if code > 0 else f"it crashed with the signal {-code}: {last_words}")
    finally:
        process.kill()


@contextlib.contextmanager
def serve(model: Path, *flags: str) -> Iterator[Daemon]:
    """stratad as users run it, in the stage's process group, so that it ends with the stage."""
    with Daemon(model, *flags, wrapped=False, own_group=False) as daemon:
        try:
            yield daemon.ready(LOAD_SECONDS)
        finally:
            print(
                f"---- stratad --model {model} {' '.join(flags)}\n{daemon.log()[-4000:]}", file=sys.stderr, flush=True
            )
