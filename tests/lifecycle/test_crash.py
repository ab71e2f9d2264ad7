"""An engine that dies or hangs costs its running requests, and nothing else."""

import http.client
import json
import os
import signal

import pytest
from harness import BIN, TINY, alive, suspend, wait_for
from harness.asking import ROUTES, ask, error_code, failure, generating


def test_a_crash_ends_every_request_and_the_engine_comes_back_once(serve, pool):
    daemon = serve(TINY, "--parallel", "6", script={"hold_after": 3})
    replies = [pool.submit(ask, daemon, route, 100, stream=stream) for route in ROUTES for stream in (False, True)]
    generating(daemon, 6)
    os.kill(daemon.starts()[0], signal.SIGKILL)
    for reply in replies:
        error = failure(reply.result())
        assert error.get("cause", error["code"]) == "engine_died"
        assert "most likely because memory ran out" in error["message"]
    daemon.script()
    assert list(pool.map(lambda route: ask(daemon, route).status, ROUTES * 2)) == [200] * 6
    assert len(daemon.starts()) == daemon.status()["starts"] == 2
    assert [entry["outcome"] for entry in daemon.requests()] == ["ok"] * 6 + ["error"] * 6


def test_an_eager_daemon_reloads_by_itself_and_a_lazy_one_waits_to_be_asked(serve):
    lazy, eager = serve(TINY, "--lazy"), serve(TINY)
    lazy.admin("load")
    os.kill(lazy.starts()[0], signal.SIGKILL)
    lazy.reaches("failed")
    os.kill(eager.starts()[0], signal.SIGKILL)
    wait_for(lambda: len(eager.starts()) == 2, "a second engine")
    eager.reaches("ready")
    assert (lazy.status()["state"], len(lazy.starts())) == ("failed", 1)
    assert ask(lazy).status == 200


def test_a_stopped_engine_is_killed_and_replaced(serve):
    daemon = serve(TINY, "--hang-timeout", "12")
    [engine] = daemon.starts()
    suspend(engine)
    error = failure(ask(daemon))
    assert error["code"] == "engine_died" and "hung: it sent no heartbeat" in error["message"]
    assert ask(daemon).status == 200 and not alive(engine)


@pytest.mark.parametrize(("flags", "code"), [([], "engine_died"), (["--lazy"], "engine_start_failed")])
def test_an_engine_that_beats_but_makes_no_progress_is_killed(serve, flags, code):
    daemon = serve(TINY, "--hang-timeout", "4", *flags, script={})
    daemon.script(stall=True)
    error = failure(ask(daemon))
    assert error["code"] == code and "hung: it made no progress" in error["message"]
    wait_for(lambda: not alive(daemon.starts()[0]), "the engine to end")


def test_neither_a_long_prefill_nor_an_idle_engine_is_a_hang(serve, pool):
    """A third daemon with a real hang is the clock."""
    busy, idle, hung = (serve(TINY, "--hang-timeout", limit, script={"hold_after": 0}) for limit in "335")
    prefill = pool.submit(ask, busy)
    wait_for(busy.jobs, "the job")
    hung.script(stall=True)
    assert error_code(ask(hung)) == "engine_died"
    busy.script()
    assert prefill.result().status == 200
    assert busy.status()["last_error"] is idle.status()["last_error"] is None


def test_a_client_that_leaves_frees_its_slot_or_its_place(serve):
    daemon = serve(TINY, "--parallel", "1", script={"hold_after": 3})
    running, waiting = ask(daemon, tokens=100, stream=True), ask(daemon, tokens=100, stream=True)
    generating(daemon, 1, queued=1)
    waiting.close()
    generating(daemon, 1)
    running.close()
    assert ask(daemon, tokens=2).status == 200
    assert [entry["outcome"] for entry in daemon.requests()] == ["ok", "disconnected", "disconnected"]


def test_a_client_that_leaves_before_any_answer_is_noticed(serve):
    daemon = serve(TINY, script={"hold_after": 3})
    client = http.client.HTTPConnection("127.0.0.1", daemon.port)
    client.request("POST", "/v1/completions", '{"prompt": "hi", "max_tokens": 100}')
    generating(daemon)
    client.close()
    [entry] = wait_for(daemon.requests, "the entry")
    assert (entry["outcome"], entry["status"]) == ("disconnected", 499)
    wait_for(lambda: "Cancel" in daemon.received()[-1], "the job to be cancelled")
    client.request("POST", "/v1/completions", "{", {"Content-Length": "100"})
    client.close()
    wait_for(lambda: [entry["outcome"] for entry in daemon.requests()] == ["disconnected"] * 2, "the second entry")


def test_a_kill_behind_a_wrapper_script_is_still_a_kill(serve):
    daemon = serve(TINY, "--lazy", before=f'{BIN}/stratad "$@"; exit')
    daemon.admin("load")
    [claim] = daemon.folder.glob("strata/engine-*")
    os.kill(json.loads(claim.read_text())["engine_pid"], signal.SIGKILL)
    assert "because memory ran out" in wait_for(lambda: daemon.status()["last_error"], "the crash")
