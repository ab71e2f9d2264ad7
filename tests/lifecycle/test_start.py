"""Ready means ready, and an engine that cannot start is an answer."""

import os
import shutil
import signal

import pytest
from harness import BIN, TINY, Daemon, wait_for
from harness.asking import ROUTES, ask, error_code, failure, generating

DAMAGES = {
    "missing": (lambda program: program.unlink(), "No such file"),
    "not executable": (lambda program: program.chmod(0o644), "Permission denied"),
    "no interpreter": (lambda program: program.write_text("#!/no/such/shell\n"), "interpreter is missing"),
    "exits": (
        lambda program: program.write_text("#!/bin/sh\necho no driver\nexit 7\n"),
        "7; its last output: no driver",
    ),
    "babbles": (lambda program: program.write_text("#!/bin/sh\necho hello >&0\nexec sleep 600\n"), "cannot read"),
}


def test_ready_is_announced_only_once_the_model_answers(launch, pool):
    daemon = launch(TINY, script={"hold_load": True})
    wait_for(lambda: "STATUS=loading: reading weights: 50% of 1.00 GiB" in daemon.notes, "progress in STATUS=")
    wait_for(lambda: "EXTEND_TIMEOUT_USEC=30000000" in daemon.notes, "more time to be asked for")
    daemon.logs("reading weights: 50% of 1.00 GiB")
    health = daemon.get("/health")
    assert (health.status, health.json()["status"], health.json()["loaded"]) == (503, "loading", False)
    assert "progress   reading weights: 50% of 1.00 GiB" in daemon.admin("status")
    early = pool.submit(ask, daemon, stream=True)
    generating(daemon, 0, queued=1)
    assert "READY=1" not in daemon.notes and not early.done()

    daemon.script()
    assert daemon.ready().get("/health").json() == {
        "status": "ok",
        "state": "ready",
        "model": str(TINY),
        "max_context": 4096,
        "images": False,
        "api_key": False,
        "loaded": True,
        "service": "strata",
    }
    assert error_code(early.result()) is None
    assert daemon.status()["progress"] is None
    wait_for(lambda: f"STATUS=ready: {TINY} on 127.0.0.1:{daemon.port}" in daemon.notes, "the status to follow")
    daemon.logs(f"curl {daemon.url}/v1/chat/completions")


def test_a_lazy_daemon_loads_once_for_a_crowd(serve, pool):
    daemon = serve(TINY, "--lazy")
    health = daemon.get("/health").json()
    assert (health["status"], health["loaded"], daemon.starts()) == ("ok", False, [])
    assert list(pool.map(lambda route: ask(daemon, route).status, ROUTES * 4)) == [200] * 12
    assert daemon.starts() == [daemon.status()["engine_pid"]]


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_engine_that_cannot_start_is_a_503_everywhere_and_leaks_nothing(serve, damage):
    daemon = serve(TINY, "--lazy")
    spoil, cause = DAMAGES[damage]
    spoil(daemon.program)
    assert error_code(ask(daemon)) == "engine_start_failed"
    files, threads = daemon.held()
    for route in ROUTES * 3:
        for stream in (False, True):
            reply = ask(daemon, route, stream=stream)
            error = failure(reply)
            assert (reply.status, error["code"]) == (503, "engine_start_failed") and cause in error["message"]
    health = daemon.get("/health")
    assert (health.status, health.json()["status"]) == (503, "failed") and cause in health.json()["error"]["message"]
    assert cause in daemon.status()["last_error"]
    assert {(entry["outcome"], entry["status"]) for entry in daemon.requests()} == {("error", 503)}
    refusal = daemon.cli("load")
    assert refusal.returncode == 1 and cause in refusal.stderr
    wait_for(lambda: daemon.held()[0] <= files and daemon.held()[1] <= threads, "files and threads to be let go")

    daemon.write_program()
    assert ask(daemon).status == daemon.get("/health").status == 200


@pytest.mark.parametrize(
    ("script", "cause"), [({"load_error": "the card is on fire"}, "on fire"), ({"version": 99}, "protocol 99")]
)
def test_a_first_load_that_fails_is_exit_status_1(launch, script, cause):
    daemon = launch(TINY, script=script)
    assert daemon.exits() == 1
    assert cause in daemon.log() and "READY=1" not in daemon.notes and not daemon.socket.exists()


def test_an_eager_daemon_recovers_without_being_asked(serve):
    daemon = serve(TINY, script={})
    daemon.script(load_error="not now")
    assert daemon.cli("reload").returncode == 1
    assert daemon.get("/health").status == 503
    daemon.script()
    daemon.reaches("ready")


def test_a_slow_failure_backs_off_but_yields_to_an_order(serve):
    daemon = serve(TINY, "--lazy", script={"load_error": "too slow"}, before="sleep 5.1")
    reply = ask(daemon)
    daemon.write_program()
    daemon.script()
    assert error_code(reply) == "engine_start_failed" and 1 <= int(reply.headers["Retry-After"]) <= 3
    daemon.admin("load")
    assert len(daemon.starts()) == 2


def test_requests_wait_through_a_load_that_a_signal_ended(serve, pool):
    daemon = serve(TINY, "--lazy", script={"hold_load": True})
    waiter = pool.submit(ask, daemon)
    wait_for(daemon.received, "the load")
    os.kill(daemon.starts()[0], signal.SIGTERM)
    daemon.script()
    assert (waiter.result().status, len(daemon.starts())) == (200, 2)


def test_the_watchdog_is_fed_in_mid_load_and_through_an_abstract_socket(launch):
    env = {"NOTIFY_SOCKET": f"@strata-test-{os.getpid()}", "WATCHDOG_USEC": "400000", "STRATA_API_KEY": "secret"}
    daemon = launch(TINY, script={"hold_load": True}, env=env, before="env > environment")
    wait_for(lambda: daemon.notes.count("WATCHDOG=1") >= 3 and daemon.received(), "three signs of life")
    engine = (daemon.folder / "environment").read_text()
    assert not any(name in engine for name in env)


def test_the_engine_has_its_own_group_and_is_the_first_victim(serve):
    engine = serve(TINY, wrapped=False).status()["engine_pid"]
    assert os.getpgid(engine) == engine
    with open(f"/proc/{engine}/oom_score_adj") as score:
        assert score.read() == "1000\n"


def test_an_upgrade_does_not_change_a_running_daemons_engine(tmp_path):
    daemon = Daemon(TINY, "--lazy", wrapped=False)
    daemon.command[0] = program = shutil.copy(BIN / "stratad", tmp_path)
    with daemon:
        os.unlink(program)
        assert ask(daemon.ready()).status == 200


def test_the_before_load_command_decides_each_load(serve, tmp_path):
    daemon = serve(TINY, "--lazy", "--before-load", f"test -e {tmp_path}/go")
    assert "failed with exit status: 1" in failure(ask(daemon))["message"] and not daemon.starts()
    (tmp_path / "go").touch()
    assert ask(daemon).status == 200
