"""Each fault gets one message that names its cause."""

import shutil
import socket

import pytest
from harness import MODELS, TINY, Daemon
from harness.asking import CHAT, ROUTES, ask, error_code, failure, generating

GGUF = TINY.read_bytes()
TENSOR = b"blk.0.attn_q.weight"
TYPE_AT = GGUF.index(TENSOR) + len(TENSOR) + 4 + 2 * 8


def only_error(daemon):
    assert daemon.exits() == 1 and "READY=1" not in daemon.notes
    [error] = [line for line in daemon.log().splitlines() if "error" in line or "panic" in line]
    return error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (GGUF[:100], "truncated"),
        (GGUF[:-100], "truncated"),
        (GGUF[:8] + b"\xff" * 16 + GGUF[24:], "claims more than"),
        (GGUF.replace(b"llama", b"mamba"), 'the architecture "mamba" is not supported'),
        (GGUF[:TYPE_AT] + b"\xc8" + GGUF[TYPE_AT + 1 :], "blk.0.attn_q.weight has the unsupported weight type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_gguf(launch, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.gguf").write_bytes(content)
    assert cause in only_error(launch(tmp_path / "bad.gguf"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_bad_folder(launch, tmp_path, name, damage):
    file = shutil.copytree(MODELS / "llama", tmp_path / "model") / name
    content = file.read_bytes()
    file.unlink()
    if damage == "cut":
        file.write_bytes(content[:-50])
    assert name in only_error(launch(file.parent))


def test_a_lazy_daemon_answers_for_a_model_that_is_not_there_yet(serve, tmp_path):
    daemon = serve(tmp_path / "late.gguf", "--lazy")
    for route in ROUTES:
        error = failure(ask(daemon, route, stream=True))
        assert error["code"] == "engine_start_failed" and "late.gguf" in error["message"]
    assert daemon.get("/health").json()["status"] == "failed"
    (tmp_path / "late.gguf").write_bytes(GGUF)
    assert ask(daemon).status == 200


def test_a_port_in_use_and_a_socket_that_cannot_be(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in only_error(launch(TINY, "--port", str(port)))
    (tmp_path / "notes").write_text("kept")
    assert "no socket is in the way" in only_error(launch(TINY, "--socket", tmp_path / "notes"))
    assert (tmp_path / "notes").read_text() == "kept"
    assert "/no/such/admin.sock" in only_error(launch(TINY, "--socket", "/no/such/admin.sock"))


@pytest.fixture(scope="module")
def daemon():
    with Daemon(TINY, "--max-context", "64", "--lazy") as running:
        yield running.ready()
        assert not running.starts(), "a bad request needs no engine"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b'{"messages": [', 400, "JSON"),
        (CHAT, b"\xff\xfe", 400, ""),
        ("/v1/completions", {"prompt": [1, 384]}, 400, "384"),
        ("/v1/completions", {"prompt": [1] * 65}, 400, "64 tokens"),
        (CHAT, b" " * (65 << 20), 413, "limit"),
        ("/v1/nothing", {}, 404, "/v1/nothing"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_request(daemon, path, body, status, cause):
    assert daemon.get("/v1/models").status == 200
    reply = daemon.post(path, body)
    assert reply.status == status and cause in failure(reply)["message"]


def test_the_queue_holds_its_limit_behind_the_running_requests(serve, pool):
    daemon = serve(TINY, "--max-queue=64", script={"hold_after": 1})
    streams = list(pool.map(lambda _: ask(daemon, stream=True), range(68)))
    generating(daemon, 4, queued=64)
    refusal = ask(daemon)
    assert (refusal.status, error_code(refusal), refusal.headers["Retry-After"]) == (429, "queue_full", "1")
    daemon.script()
    assert [error_code(stream) for stream in streams] == [None] * 68
    assert ask(daemon).json()["usage"]["completion_tokens"] == 4
