"""The HAProxy example, with two daemons."""

import contextlib
import copy
import socket
import subprocess
import threading

import pytest
from harness import ROOT, TINY, wait_for
from harness.asking import MESSAGES, ask, error_code


@pytest.fixture
def cluster(serve, tmp_path):
    """The balancer, to be called like a daemon, and the two behind it."""
    daemons = [serve(TINY, script={"delay": 0.005}) for _ in "12"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = (ROOT / "docs/haproxy.cfg").read_text().replace("127.0.0.1:8000", f"fd@{listener.fileno()}")
        for number, daemon in enumerate(daemons, 1):
            config = config.replace(f"192.0.2.{number}:8080", f"127.0.0.1:{daemon.port}")
        assert "192.0.2" not in config
        (tmp_path / "haproxy.cfg").write_text(config)
        front = copy.copy(daemons[0])
        front.port = listener.getsockname()[1]
        with subprocess.Popen(["haproxy", "-f", tmp_path / "haproxy.cfg"], pass_fds=[listener.fileno()]) as haproxy:
            listener.close()
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(haproxy.kill)
                yield front, daemons


def turns(topic, count, system):
    opening = [{"role": "system", "content": "Be brief."}] * system + [{"role": "user", "content": f"topic {topic}"}]
    return opening + [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "more"}] * count


def test_a_conversation_stays_on_one_daemon(cluster):
    front, daemons = cluster
    homes = []
    for topic in range(16):
        before = len(daemons[0].jobs())
        for count in range(3):
            assert ask(front, tokens=1, messages=turns(topic, count, system=topic % 2)).status == 200
        homes.append(len(daemons[0].jobs()) - before)
    assert set(homes) == {0, 3}


def test_stopping_one_daemon_under_load_costs_only_the_streams_that_it_had_begun(cluster, pool):
    front, (leaving, staying) = cluster
    enough = threading.Event()

    def client(topic):
        codes, stream = [], topic % 2 == 0
        while not enough.is_set():
            reply = ask(front, MESSAGES, 20, messages=turns(topic, 0, 0), stream=stream)
            codes.append((reply.status, stream, error_code(reply)))
        return codes

    clients = [pool.submit(client, topic) for topic in range(12)]
    try:
        wait_for(lambda: len(leaving.jobs()) > 10 and staying.jobs(), "load on both")
        leaving.signal_group()
        assert leaving.exits() == 0
        served = len(staying.jobs())
        wait_for(lambda: len(staying.jobs()) > served + 24, "the other to take over")
    finally:
        enough.set()
    for codes in (client.result() for client in clients):
        failures = [code for code in codes if code[2]]
        assert failures in ([], [(200, True, "engine_died")], [(200, True, "stopping")])
