"""Requests, disconnects, signals, kills and orders in a seeded mix, against the real engine.

CHAOS_ROUNDS=1000 CHAOS_SEED=2 tests/run -k chaos
"""

import collections
import contextlib
import os
import random
import signal
import socket
import time

import pytest
from harness import MODELS, alive, wait_for
from harness.asking import ROUTES, ask, error_code

ROUNDS = int(os.environ.get("CHAOS_ROUNDS", "20"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
FILES = [MODELS / name / "model.gguf" for name in ("llama", "granitemoe")]
EXCUSES = {"engine_died", "engine_start_failed", "unloaded"}
# Each engine checks that the one before it has been reaped.
ALONE = 'for pid in $(tail -n 2 starts | head -n -1); do kill -0 "$pid" 2>/dev/null && touch overlap; done'


def request(daemon, dice):
    code = error_code(ask(daemon, dice.choice(ROUTES), dice.choice([1, 20, 300]), stream=dice.random() < 0.5))
    assert code is None or code in EXCUSES
    return code or "answered"


def leave_a_stream(daemon, dice):
    reply = ask(daemon, dice.choice(ROUTES), 3000, stream=True)
    time.sleep(dice.random() / 20)
    reply.close()


def leave_at_once(daemon, dice):
    body = b'{"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3000, "ignore_eos": true}'
    message = b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with socket.create_connection(("127.0.0.1", daemon.port)) as client:
        client.sendall(message[: dice.choice([20, -20, None])])
        time.sleep(dice.random() / 50)


def order(daemon, dice):
    words = dice.choice([["load"], ["unload"], ["reload"], ["load", dice.choice(FILES)]])
    done = daemon.cli(*words, *(["--force"] if words != ["load"] and dice.random() < 0.5 else []))
    assert done.returncode == 0 or "unloaded" in done.stderr or "could not start" in done.stderr, done.stderr


def hang_up(daemon, dice):
    daemon.signal_group(signal.SIGHUP)


def kill_the_engine(daemon, dice):
    if engine := daemon.status()["engine_pid"]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(engine, dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGABRT]))


MOVES = {request: 12, leave_a_stream: 3, leave_at_once: 3, order: 3, hang_up: 1, kill_the_engine: 1}


def play(move, daemon, seed):
    dice = random.Random(seed)
    time.sleep(dice.random() / 20)
    return move(daemon, dice)


def at_rest(daemon):
    daemon.admin("reload")
    daemon.admin("load")
    status = daemon.status()
    assert (status["state"], status["progress"]) == ("ready", None)
    wait_for(lambda: not (now := daemon.status())["running"] and not now["queued"], "no request to be left")


@pytest.mark.timeout(120 + 5 * ROUNDS)
@pytest.mark.parametrize("flags", [[], ["--lazy"]], ids=["eager", "lazy"])
def test_chaos_leaves_no_request_unanswered_and_nothing_behind(serve, pool, flags):
    daemon = serve(FILES[0], "--threads", "1", "--parallel", "2", *flags, before=f"ulimit -c 0; {ALONE}")
    at_rest(daemon)
    files, threads = daemon.held()
    dice, outcomes = random.Random(SEED + len(flags)), collections.Counter()
    for _ in range(ROUNDS):
        moves = dice.choices(list(MOVES), list(MOVES.values()), k=6)
        outcomes.update(played.result() for played in [pool.submit(play, m, daemon, dice.random()) for m in moves])
    print(f"{len(daemon.starts())} engines, {dict(outcomes)}")
    assert outcomes["answered"] > ROUNDS

    at_rest(daemon)
    wait_for(lambda: daemon.held()[0] <= files and daemon.held()[1] <= threads, "files and threads to be let go")
    assert [pid for pid in daemon.starts() if alive(pid)] == [daemon.status()["engine_pid"]]
    daemon.signal_group()
    assert daemon.exits() == 0 and not alive(daemon.starts()[-1])
    assert not (daemon.folder / "overlap").exists() and "panicked" not in daemon.log()
