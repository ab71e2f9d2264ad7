from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from harness import MODELS, Daemon
from harness.hub import Hub


@pytest.fixture
def launch() -> Iterator[Callable[..., Daemon]]:
    """Starts daemons, with the arguments of `Daemon`, and ends them after the test. A failed test shows their logs."""
    daemons: list[Daemon] = []

    def start(model: str | Path | None, *flags: str | Path, before: str = "", **options: Any) -> Daemon:
        daemons.append(daemon := Daemon(model, *flags, **options))
        daemon.write_program(before)
        return daemon.start()

    yield start
    for daemon in daemons:
        print(daemon.log()[-20_000:])
        daemon.close()


@pytest.fixture
def serve(launch: Callable[..., Daemon]) -> Callable[..., Daemon]:
    """As `launch`, but waits for READY=1."""
    return lambda *arguments, **options: launch(*arguments, **options).ready()


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    """For calls that wait. Those that a failed test leaves behind end with its daemons."""
    executor = ThreadPoolExecutor(80)
    yield executor
    executor.shutdown(wait=False)


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[Hub]:
    """Offers the tiny granitemoe folder as owner/tiny. Its `env` points a program at it and at an empty cache."""
    server = Hub(tmp_path / "cache")
    server.offer(MODELS / "granitemoe", "*config.json", "tokenizer.json", "model.safetensors")
    yield server
    server.close()
