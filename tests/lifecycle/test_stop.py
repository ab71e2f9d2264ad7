"""A stop is terminal, answers everyone, and closes the port only when the engine is gone."""

import os
import signal
import socket
import subprocess

import pytest
from harness import BIN, TINY, alive, listening, suspend, wait_for
from harness.asking import ROUTES, ask, error_code, generating


def assert_clean_exit(daemon, starts=1):
    assert daemon.exits() == 0
    assert len(daemon.starts()) == starts
    assert not any(map(alive, daemon.starts()))
    assert not daemon.socket.exists() and not listening(daemon.port)
    wait_for(lambda: "STOPPING=1" in daemon.notes, "STOPPING=1")
    assert "READY=1" not in daemon.notes[daemon.notes.index("STOPPING=1") :]
    assert not list(daemon.folder.glob("strata/engine-*"))


def every_kind_of_request(daemon, pool):
    kinds = [(route, stream) for route in ROUTES for stream in (False, True)]
    return [pool.submit(ask, daemon, route, 100, stream=stream) for route, stream in kinds]


@pytest.mark.parametrize("how", ["group", "interrupt", "command"])
def test_a_stop_ends_running_requests_and_refuses_waiting_ones(serve, pool, how):
    daemon = serve(TINY, "--parallel", "6", script={"hold_after": 3})
    running = every_kind_of_request(daemon, pool)
    generating(daemon, 6)
    waiting = every_kind_of_request(daemon, pool)
    generating(daemon, 6, queued=6)
    if how == "command":
        daemon.admin("stop")
        assert not listening(daemon.port)
    else:
        daemon.signal_group(signal.SIGTERM if how == "group" else signal.SIGINT)
    assert [error_code(reply.result()) for reply in running] == ["engine_died"] * 6
    assert [reply.result().status for reply in running] == [503, 200] * 3
    assert [error_code(reply.result()) for reply in waiting] == ["stopping"] * 6
    assert_clean_exit(daemon)


@pytest.mark.parametrize("flags", [[], ["--lazy"]])
def test_nothing_restarts_when_the_signal_reaches_the_engine_first(serve, pool, flags):
    daemon = serve(TINY, "--parallel", "6", *flags, script={"hold_after": 3})
    running = every_kind_of_request(daemon, pool)
    generating(daemon, 6)
    os.kill(daemon.starts()[0], signal.SIGTERM)
    assert error_code(running[0].result()) == "engine_died"
    daemon.process.terminate()
    assert [error_code(reply.result()) for reply in running[1:]] == ["engine_died"] * 5
    assert_clean_exit(daemon)


def test_a_stop_in_mid_load_answers_every_waiter_with_a_status(serve, pool):
    daemon = serve(TINY, "--lazy", script={"hold_load": True})
    waiting = every_kind_of_request(daemon, pool)
    generating(daemon, 0, queued=6)
    wait_for(daemon.starts, "the engine")
    daemon.signal_group()
    assert [(reply.result().status, error_code(reply.result())) for reply in waiting] == [(503, "stopping")] * 6
    assert_clean_exit(daemon)


def test_stopping_is_terminal_and_the_port_outlives_the_engine(serve):
    daemon = serve(TINY, "--stop-timeout", "10m")
    [engine] = daemon.starts()
    suspend(engine)
    daemon.process.terminate()
    daemon.reaches("stopping")
    daemon.process.send_signal(signal.SIGHUP)
    for verb in ("load", "reload", "unload"):
        refusal = daemon.cli(verb)
        assert (refusal.returncode, refusal.stderr) == (1, "strata: the server is stopping\n")
    health = daemon.get("/health")
    assert (health.status, health.json()["status"]) == (503, "stopping")
    assert [error_code(ask(daemon, route)) for route in ROUTES] == ["stopping"] * 3
    assert error_code(daemon.post("/load", {})) == "stopping"
    daemon.process.terminate()
    wait_for(lambda: not listening(daemon.port), "the port to close")
    assert not alive(engine)
    assert_clean_exit(daemon)
    assert "RELOADING=1" not in daemon.notes


def test_an_engine_that_ignores_sigterm_is_killed_with_its_children(serve):
    daemon = serve(TINY, "--stop-timeout", "0.1", before="trap '' TERM; sleep 600 & echo $! > child")
    daemon.process.terminate()
    assert_clean_exit(daemon)
    wait_for(lambda: not alive(int((daemon.folder / "child").read_text())), "the engine's child to end")


def test_a_stray_process_that_holds_the_engines_pipes_does_not_delay_a_stop(serve):
    daemon = serve(TINY, before="exec 3<&0; setsid sleep 600 & echo $! > stray")
    stray = int((daemon.folder / "stray").read_text())
    try:
        daemon.process.terminate()
        assert_clean_exit(daemon)
    finally:
        os.kill(stray, signal.SIGKILL)


def test_clients_that_say_nothing_do_not_delay_a_stop(serve):
    daemon = serve(TINY)
    with socket.create_connection(("127.0.0.1", daemon.port)) as silent, socket.socket(socket.AF_UNIX) as half:
        half.connect(str(daemon.socket))
        half.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert daemon.get("/health").status == 200
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0, "stratad waited for the clients' own time limit of 30 s"
        assert silent.recv(1) == b""


def test_a_browser_that_hangs_does_not_delay_a_stop(serve, tmp_path):
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho $$ "$1" > "$0.called"\nexec sleep 600\n')
    browser.chmod(0o755)
    daemon = serve(TINY, "--open", env={"BROWSER": browser})
    called = tmp_path / "browser.called"
    pid, url = wait_for(lambda: called.exists() and called.read_text().split(), "the browser")
    try:
        assert url == f"{daemon.url}/"
        daemon.signal_group(signal.SIGINT)
        assert_clean_exit(daemon)
        assert alive(int(pid))
    finally:
        os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("before", ["", "exec sleep 600"], ids=["ready", "loading"])
def test_a_killed_daemon_takes_its_engine_along_and_its_socket_is_taken_over(launch, before):
    daemon = launch(TINY, before=before)
    [engine] = wait_for(daemon.starts, "the engine") if before else daemon.ready().starts()
    daemon.process.kill()
    daemon.exits()
    wait_for(lambda: not alive(engine), "the engine to follow")
    assert daemon.socket.exists() and daemon.cli("status").returncode == 3
    daemon.write_program()
    assert ask(daemon.start().ready()).status == 200


def test_a_live_socket_is_never_taken_over(serve):
    daemon = serve(TINY, "--lazy")
    command = [BIN / "stratad", "--model", TINY, "--port", "0", "--socket", daemon.socket]
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and "another stratad is using it" in second.stderr
    assert daemon.status()["pid"] == daemon.process.pid
