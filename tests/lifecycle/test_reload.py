"""Reload, switch and unload."""

import json
import signal

import pytest
from harness import MODELS, TINY, alive, wait_for
from harness.asking import ask, error_code, generating

OTHER = MODELS / "granitemoe/model.gguf"


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"model": str(TINY), "max_context": 512}))
    return path


def readiness(daemon):
    return [note for note in daemon.notes if note in ("READY=1", "RELOADING=1")]


def test_sighup_reads_the_config_again_and_replaces_the_engine(serve, config):
    check = 'for pid in $(head -n -1 starts); do kill -0 "$pid" && touch overlap; done'
    daemon = serve(None, "--config", config, before=check)
    config.write_text(json.dumps({"model": str(OTHER), "max_context": 256}))
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: readiness(daemon) == ["READY=1", "RELOADING=1", "READY=1"], "the reload")
    status = daemon.status()
    assert (status["state"], status["model"], status["max_context"]) == ("ready", str(OTHER), 256)
    assert daemon.starts()[1:] == [status["engine_pid"]] and not (daemon.folder / "overlap").exists()
    assert any(note.startswith("MONOTONIC_USEC=") for note in daemon.notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"model": }', "line 2"),
        ('{"model": "/no/such.gguf"}', "/no/such.gguf"),
        (json.dumps({"model": __file__}), "not a GGUF file"),
        (json.dumps({"model": str(TINY), "kv": "f12"}), "use f16, f32 or int8"),
    ],
)
def test_a_bad_reload_is_refused_and_the_engine_stays(serve, config, text, cause):
    daemon = serve(None, "--config", config)
    config.write_text(text)
    refusal = daemon.cli("reload")
    assert refusal.returncode == 1 and cause in refusal.stderr
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: readiness(daemon) == ["READY=1"] + ["RELOADING=1", "READY=1"] * 2, "READY=1 all the same")
    assert ask(daemon).status == 200 and len(daemon.starts()) == 1
    assert daemon.status()["max_context"] == 512


@pytest.mark.parametrize("order", [["reload"], ["load", OTHER], ["unload"]], ids=lambda order: order[0])
@pytest.mark.parametrize("force", [False, True])
def test_running_requests_finish_first_unless_forced(serve, pool, order, force):
    daemon = serve(TINY, script={"hold_after": 3})
    stream = ask(daemon, tokens=100, stream=True)
    generating(daemon)
    if force:
        daemon.admin(*order, "--force")
    else:
        pending = pool.submit(daemon.admin, *order)
        daemon.logs("waiting for running requests")
        assert not pending.done()
        daemon.script()
        pending.result()
    assert not alive(daemon.starts()[0])
    assert error_code(stream) == ("engine_died" if force else None)
    assert daemon.status()["state"] == ("unloaded" if order == ["unload"] else "ready")


def test_a_request_that_comes_during_a_switch_is_made_for_the_new_model(serve, pool):
    daemon = serve(TINY, script={"hold_after": 3})
    stream = ask(daemon, tokens=100, stream=True)
    switch = pool.submit(daemon.admin, "load", OTHER)
    daemon.logs("waiting for running requests")
    late = pool.submit(ask, daemon)
    generating(daemon, 1, queued=1)
    daemon.script()
    assert error_code(stream) is None and switch.result() == f"loaded {OTHER}\n"
    assert late.result().status == 200
    assert [next(iter(message)) for message in daemon.received() if "Cancel" not in message] == ["Load", "Generate"] * 2


def test_a_request_that_never_ends_delays_an_unload_only_so_long(serve):
    daemon = serve(TINY, "--drain-timeout", "0.2", script={"hold_after": 3})
    stream = ask(daemon, tokens=100, stream=True)
    daemon.admin("unload")
    assert error_code(stream) == "engine_died"


def test_a_switch_outlasts_a_reload_and_a_bad_one_changes_nothing(serve):
    daemon = serve(TINY)
    assert daemon.cli("load", "model.gguf", cwd=OTHER.parent).returncode == 0
    refusal = daemon.cli("load", "/no/such.gguf")
    assert refusal.returncode == 1 and "/no/such.gguf" in refusal.stderr
    daemon.admin("load", OTHER)
    assert len(daemon.starts()) == 2
    assert daemon.admin("reload") == f"reloaded, with {OTHER}\n"


def test_an_unload_calls_off_a_load(serve, pool):
    daemon = serve(TINY, "--lazy", script={"hold_load": True})
    load = pool.submit(daemon.cli, "load")
    wait_for(daemon.received, "the load")
    daemon.admin("unload")
    assert not alive(daemon.starts()[0]) and load.result().returncode == 1
    status = daemon.status()
    assert (status["state"], status["progress"], status["last_error"]) == ("unloaded", None, None)


def test_an_idle_engine_is_unloaded_and_a_busy_one_is_not(serve):
    busy, idle = (serve(TINY, "--lazy", "--idle-unload", "300ms", script={"hold_after": 5}) for _ in "ab")
    stream = ask(busy, tokens=100, stream=True)
    for starts in (1, 2):
        assert ask(idle).status == 200
        idle.reaches("unloaded")
        assert idle.get("/health").status == 200 and len(idle.starts()) == starts
    busy.script()
    assert error_code(stream) is None
    busy.reaches("unloaded")


def test_the_network_may_load_and_unload_but_not_while_requests_run(serve, pool):
    daemon = serve(TINY, "--lazy", script={"hold_after": 3})
    assert daemon.post("/load", {}).json()["loaded"] is True
    stream = ask(daemon, tokens=100, stream=True)
    generating(daemon)
    refusal = daemon.post("/unload", {})
    assert (refusal.status, error_code(refusal)) == (409, "busy")
    patient = pool.submit(daemon.post, "/v1/unload?wait=60", {})
    daemon.script()
    assert patient.result().json()["loaded"] is False and error_code(stream) is None
    assert not alive(daemon.starts()[0])
