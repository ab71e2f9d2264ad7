"""The load lock and the admission check."""

import fcntl
import json
import os
import re
import subprocess

import pytest
from harness import TINY, wait_for
from harness.asking import ask, failure
from harness.engine import run


@pytest.fixture
def neighbour(tmp_path):
    """Plays another daemon's engine, which holds its reservation until the file is closed."""
    (tmp_path / "strata").mkdir(0o700)
    with open(tmp_path / "strata/engine-neighbour.lock", "w") as file:

        def reserve(budget_bytes, daemon_pid):
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump({"budget_bytes": budget_bytes, "daemon_pid": daemon_pid, "engine_pid": os.getpid()}, file)
            file.flush()
            return file

        yield reserve


@pytest.mark.parametrize("ending", ["loads", "is killed"])
def test_one_users_daemons_load_one_at_a_time(launch, tmp_path, ending):
    shared = {"XDG_RUNTIME_DIR": tmp_path}
    first = launch(TINY, script={"hold_load": True}, env=shared)
    wait_for(first.received, "the first load")
    second = launch(TINY, env=shared)
    second.logs("waiting for another stratad to finish loading")
    assert second.get("/health").status == 503 and not second.starts()
    if ending == "loads":
        first.script()
    else:
        first.process.kill()
    assert ask(second.ready()).status == 200


def test_memory_that_another_engine_has_reserved_is_not_available(serve, neighbour, tmp_path):
    reservation = neighbour(1 << 50, os.getpid())
    daemon = serve(TINY, "--lazy", env={"XDG_RUNTIME_DIR": tmp_path})
    refusal = r"needs [\d.]+ MiB of memory, but only 0 B is available .* after [\d.]+ [TP]iB .* --no-memory-check"
    assert re.search(refusal, failure(ask(daemon))["message"]) and not daemon.starts()
    assert ask(serve(TINY, "--no-memory-check", env={"XDG_RUNTIME_DIR": tmp_path})).status == 200
    reservation.close()
    assert ask(daemon).status == 200


def test_an_engine_whose_daemon_is_gone_is_waited_for(launch, neighbour, tmp_path):
    with subprocess.Popen(["true"]) as gone:
        reservation = neighbour(1, gone.pid)
    daemon = launch(TINY, env={"XDG_RUNTIME_DIR": tmp_path})
    daemon.logs("waiting for an earlier engine to free its memory")
    assert not daemon.starts()
    reservation.close()
    [own] = daemon.ready().starts()
    [claim] = (tmp_path / "strata").glob("engine-*")
    assert json.loads(claim.read_text())["engine_pid"] == own


def test_a_stop_does_not_wait_for_the_lock(launch, tmp_path):
    (tmp_path / "strata").mkdir(0o700)
    with open(tmp_path / "strata/load.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        daemon = launch(TINY, env={"XDG_RUNTIME_DIR": tmp_path})
        daemon.logs("waiting for another stratad")
        daemon.process.terminate()
        assert (daemon.exits(), daemon.starts()) == (0, [])


def test_experts_beyond_the_ram_limit_are_read_from_disk(serve, tmp_path):
    run("strata-lab", "generate", "qwen36", tmp_path / "m.gguf", "--layers=4", "--sparse", "--vocab-size=512")
    daemon = serve(tmp_path / "m.gguf", "--device=cpu", "--ram-limit=600M")
    assert "of experts do not fit in RAM" in daemon.log() and ask(daemon).status == 200
    assert daemon.get("/api/strata").json()["ram_bytes"] < 600 << 20
