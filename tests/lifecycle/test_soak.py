"""64 clients that stream, stall and disconnect, against the real engine.

SOAK_REQUESTS=500 tests/run -k soak -rP
"""

import collections
import os
import random
import re
import time
from pathlib import Path

import pytest
from harness import MODELS, wait_for
from harness.asking import ROUTES, ask, error_code, generating

CLIENTS = 64
REQUESTS = int(os.environ.get("SOAK_REQUESTS", "6"))
"""For each client, after a warm-up that fills the caches."""


def client(daemon, seed, requests):
    dice, outcomes = random.Random(seed), []
    for _ in range(requests):
        habit = dice.choice(["wait", "stream", "stall", "leave"])
        text = f"{dice.randrange(20)} " * dice.randrange(1, 60)
        route = dice.choice(ROUTES)
        prompt = {"input": text} if "responses" in route else {"messages": [{"role": "user", "content": text}]}
        reply = ask(
            daemon, route, 2000 if habit == "leave" else dice.randrange(1, 40), stream=habit != "wait", **prompt
        )
        time.sleep(dice.random() * {"stall": 0.5, "leave": 0.05}.get(habit, 0))
        if habit == "leave" and reply.status == 200:
            reply.close()
            outcomes.append("left")
        else:
            outcomes.append(error_code(reply) or "answered")
    return outcomes


def memory_kib(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.timeout(300 + 5 * REQUESTS)
def test_every_request_is_answered_and_memory_and_files_stay_flat(serve, pool):
    daemon = serve(MODELS / "granitemoe/model.gguf", "--cache-ram", "2M", "--threads", "1", "--max-queue", "128")
    pids, (files, threads) = (daemon.process.pid, *daemon.starts()), daemon.held()

    def soak(first_seed, requests):
        clients = [pool.submit(client, daemon, first_seed + number, requests) for number in range(CLIENTS)]
        outcomes = collections.Counter(outcome for done in clients for outcome in done.result())
        assert set(outcomes) == {"answered", "left"}
        generating(daemon, 0)
        wait_for(lambda: daemon.held()[0] <= files and daemon.held()[1] <= threads, "files and threads to be let go")
        memory = [memory_kib(pid) for pid in pids]
        print(f"{dict(outcomes)}; KiB in the daemon and the engine: {memory}")
        return memory

    warm, late = soak(0, 6), soak(CLIENTS, REQUESTS)
    assert all(after - before < 4 << 10 for before, after in zip(warm, late, strict=True))
    assert len(daemon.starts()) == 1
