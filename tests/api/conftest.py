from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from harness import Daemon

from .replay import XML_TEMPLATE, Replay, copy_model


@pytest.fixture(scope="package")
def shared_replay(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Replay]:
    model = copy_model(tmp_path_factory.mktemp("replay"))
    with Daemon(model, "--chat-template", XML_TEMPLATE, "--max-context", "2048", script={}) as daemon:
        yield Replay(daemon.ready())


@pytest.fixture
def replay(shared_replay: Replay) -> Replay:
    """A model that reasons and writes XML calls."""
    shared_replay.says("</think>Fine.")
    return shared_replay


@pytest.fixture
def model(tmp_path: Path) -> Path:
    """A model folder that the test may change."""
    return copy_model(tmp_path)


@pytest.fixture
def with_template(serve: Callable[..., Daemon], model: Path) -> Callable[[str], Replay]:
    def start(source: str) -> Replay:
        (model / "chat_template.jinja").write_text(source)
        return Replay(serve(model, script={"tokens": []}))

    return start
