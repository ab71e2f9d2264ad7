from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest
from harness.lavapipe import validation


@pytest.fixture
def validated(tmp_path: Path) -> Iterator[dict[str, str]]:
    """More of the environment, for one program. The test fails if the validation layers have anything to say of it."""
    log = tmp_path / "validation.txt"
    yield validation(log)
    assert log.read_text() == ""
