from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import pytest
from harness import MODELS, Daemon
from harness.hub import Hub

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return unless_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return unless_skipped_in_ci((yield))


def unless_skipped_in_ci(report: Report) -> Report:
    """A green run in CI must mean that every test ran."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr}"
    return report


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
