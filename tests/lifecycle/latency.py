#!/usr/bin/env python3
"""Times an idle stop, and `strata status` during a load and under full load. Usage: latency.py MODEL"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import Daemon
from harness.asking import ask, generating

STARTS = 10


def timed(action: Callable[[], object], into: list[float]) -> None:
    start = time.perf_counter()
    action()
    into.append(1000 * (time.perf_counter() - start))


def stop(daemon: Daemon) -> None:
    daemon.process.terminate()
    daemon.process.wait()


def measure(daemon: Daemon, loading: list[float], busy: list[float], stops: list[float]) -> None:
    while "READY=1" not in daemon.notes:
        timed(daemon.status, loading)
    streams = [ask(daemon, tokens=4000, stream=True) for _ in range(8)]
    generating(daemon, 4, queued=4)
    for _ in range(20):
        timed(daemon.status, busy)
    for stream in streams:
        stream.close()
    generating(daemon, 0)
    timed(lambda: stop(daemon), stops)


if __name__ == "__main__":
    times: dict[str, list[float]] = {"status during a load": [], "status under full load": [], "idle stop": []}
    for _ in range(STARTS):
        with Daemon(sys.argv[1], wrapped=False) as running:
            measure(running, *times.values())
    for name, values in times.items():
        print(f"{name}: median {statistics.median(values):.0f} ms, worst {max(values):.0f} ms, of {len(values)}")
