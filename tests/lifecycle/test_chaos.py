"""Requests, disconnects, signals, kills and orders in a seeded mix, against the real engine.

CHAOS_ROUNDS=1000 CHAOS_SEED=2 tests/run -k chaos
"""

import collections
import contextlib
import json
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


def play_rounds(daemon, pool, weights, seed):
    dice, outcomes = random.Random(seed), collections.Counter()
    for _ in range(ROUNDS):
        moves = dice.choices(list(weights), list(weights.values()), k=6)
        outcomes.update(played.result() for played in [pool.submit(play, m, daemon, dice.random()) for m in moves])
    print(f"{len(daemon.starts())} engines, {dict(outcomes)}")
    return outcomes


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
    outcomes = play_rounds(daemon, pool, MOVES, SEED + len(flags))
    assert outcomes["answered"] > ROUNDS

    at_rest(daemon)
    wait_for(lambda: daemon.held()[0] <= files and daemon.held()[1] <= threads, "files and threads to be let go")
    assert [pid for pid in daemon.starts() if alive(pid)] == [daemon.status()["engine_pid"]]
    daemon.signal_group()
    assert daemon.exits() == 0 and not alive(daemon.starts()[-1])
    assert not (daemon.folder / "overlap").exists() and "panicked" not in daemon.log()


NAMES = ["llama", "granitemoe", "qwen3"]
# Each engine checks that no more than one other is left.
AMONG_TWO = (
    'test "$(for pid in $(cat starts); do kill -0 "$pid" 2>/dev/null && echo; done | wc -l)" -le 2 || touch overlap'
)


def request_one(daemon, dice):
    name = dice.choice(NAMES)
    reply = ask(daemon, dice.choice(ROUTES), dice.choice([1, 20, 300]), model=name, stream=dice.random() < 0.5)
    code = error_code(reply)
    assert code is None or code in EXCUSES
    return code or "answered"


def leave_one(daemon, dice):
    reply = ask(daemon, dice.choice(ROUTES), 3000, model=dice.choice(NAMES), stream=True)
    time.sleep(dice.random() / 20)
    reply.close()


def order_one(daemon, dice):
    words = dice.choice([["load", dice.choice(NAMES)], ["unload", dice.choice(NAMES)], ["unload"], ["reload"]])
    done = daemon.cli(*words, *(["--force"] if dice.random() < 0.5 else []))
    assert done.returncode == 0 or "unloaded" in done.stderr or "could not start" in done.stderr, done.stderr


def kill_one(daemon, dice):
    if engine := daemon.status()["models"][dice.choice(NAMES)]["engine_pid"]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(engine, dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGABRT]))


MOVES_OF_THREE = {request_one: 12, leave_one: 3, leave_at_once: 2, order_one: 3, hang_up: 1, kill_one: 1}


def two_at_rest(daemon):
    daemon.admin("unload")
    for name in NAMES[:2]:
        daemon.admin("load", name)
    wait_for(lambda: not (now := daemon.status())["running"] and not now["queued"], "no request to be left")


@pytest.mark.timeout(120 + 5 * ROUNDS)
def test_chaos_among_three_models_with_room_for_two(serve, pool, tmp_path):
    models = {name: str(MODELS / name / "model.gguf") for name in NAMES}
    (tmp_path / "config.json").write_text(json.dumps({"models": models, "max_loaded": 2, "default_model": NAMES[0]}))
    flags = ["--config", tmp_path / "config.json", "--threads", "1", "--parallel", "2"]
    daemon = serve(None, *flags, before=f"ulimit -c 0; {AMONG_TWO}")
    two_at_rest(daemon)
    files, threads = daemon.held()
    outcomes = play_rounds(daemon, pool, MOVES_OF_THREE, SEED)
    assert outcomes["answered"] > ROUNDS

    daemon.admin("reload")
    two_at_rest(daemon)
    wait_for(lambda: daemon.held()[0] <= files and daemon.held()[1] <= threads, "files and threads to be let go")
    engines = {status["engine_pid"] for status in daemon.status()["models"].values()}
    assert {pid for pid in daemon.starts() if alive(pid)} == engines - {None}
    daemon.signal_group()
    assert daemon.exits() == 0 and not any(map(alive, daemon.starts()))
    assert not (daemon.folder / "overlap").exists() and "panicked" not in daemon.log()
