"""What all requests hold together is bounded, and heavy ones never crowd out light ones."""

import contextlib
import gzip
import json
import select
import socket
import zlib

import pytest
import zstandard
from api.replay import copy_model, edit_json
from harness import TINY, wait_for
from harness.asking import CHAT, ask, error_code

MIB = 1 << 20


def open_post(daemon, length, path=CHAT):
    client = socket.create_connection(("127.0.0.1", daemon.port), 60)
    client.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    return client


@pytest.mark.parametrize(("count", "mib"), [(12, 60), (200, 3)])
def test_unfinished_bodies_are_bounded_and_give_their_room_back(serve, count, mib):
    daemon = serve(TINY, script={})
    padding = " " * (mib * MIB)
    with contextlib.ExitStack() as clients:

        def add_body():
            with contextlib.suppress(OSError):
                clients.enter_context(open_post(daemon, len(padding) + 1)).sendall(padding.encode())

        def is_refused():
            # Bodies that are read side by side can all be refused, which leaves room for one more.
            add_body()
            return error_code(ask(daemon, padding=padding)) == "too_many_large_requests"

        for _ in range(count):
            add_body()
        wait_for(is_refused, "a refusal")
        assert daemon.peak_mib() < 450
        assert ask(daemon).status == 200
        assert mib < 4 or ask(daemon, padding=" " * MIB).status == 200
    wait_for(lambda: ask(daemon, padding=padding).status == 200, "the room to be given back")


def test_answers_that_nobody_reads_are_bounded_too(serve):
    daemon = serve(TINY, "--lazy")
    body = json.dumps({"content": "7" * 2 * MIB, "with_pieces": True}).encode()
    with contextlib.ExitStack() as clients:
        statuses = []
        for _ in range(8):
            client = clients.enter_context(open_post(daemon, len(body), "/tokenize"))
            client.sendall(body)
            statuses.append(client.recv(12)[-3:])
        assert (statuses[0], statuses[-1]) == (b"200", b"429") and daemon.peak_mib() < 450
        assert daemon.post("/tokenize", {"content": "7"}).status == 200


def test_a_long_answers_scores_take_little_more_than_their_text(serve, tmp_path):
    model = copy_model(tmp_path)
    edit_json(model / "config.json", lambda config: config.update(max_position_embeddings=8192))
    daemon = serve(model, script={})
    reply = ask(daemon, tokens=6000, top_logprobs=20)
    assert len(reply.json()["choices"][0]["logprobs"]["content"]) == 6000
    assert daemon.peak_mib() < 50


@pytest.mark.parametrize(
    ("encoding", "compress"), [("zstd", zstandard.compress), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_read_and_its_limit_holds_after_inflating(serve, encoding, compress):
    daemon = serve(TINY, "--lazy")

    def tokenize(body, named=encoding):
        return daemon.post("/tokenize", body, {"Content-Encoding": named})

    body = json.dumps({"content": "Hello, " * 1000}).encode()
    assert tokenize(compress(body)).json() == tokenize(body, "identity").json()
    assert f"not valid {encoding}" in tokenize(compress(body)[:-9]).json()["error"]["message"]
    assert error_code(tokenize(compress(body), "br")) == "unsupported_encoding"
    assert error_code(tokenize(compress(b" " * 300 * MIB))) == "request_too_large"
    assert daemon.peak_mib() < 200


@pytest.mark.full
def test_a_body_that_trickles_is_refused(serve):
    with open_post(serve(TINY, "--lazy"), 1000) as client:
        for _ in range(12):
            if select.select([client], [], [], 7)[0]:
                break
            client.sendall(b" ")
        assert client.recv(12) == b"HTTP/1.1 408"
