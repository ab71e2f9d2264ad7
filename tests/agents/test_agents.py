"""Codex and OpenCode from npm, with the settings of `strata connect` and no network but loopback."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, ROOT

from .day import AGENTS

pytestmark = pytest.mark.full


@pytest.fixture
def programs():
    kept = BIN.parent / "agents"
    kept.mkdir(exist_ok=True)
    with open(kept / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.copy(Path(__file__).with_name("package.json"), kept)
        subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--no-update-notifier"], cwd=kept, check=True)
    return kept / "node_modules/.bin"


@pytest.mark.parametrize("name", AGENTS)
def test_an_edit_a_crash_and_a_compaction(programs, name, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_BIN", str(BIN))
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    subprocess.run(
        [*alone, sys.executable, "-m", "agents.day", name, programs / name, tmp_path], cwd=ROOT / "tests", check=True
    )
