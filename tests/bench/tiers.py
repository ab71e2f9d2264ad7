#!/usr/bin/env python3
"""Strata and llama-server in turn, each held by a cgroup to the same memory, the system's cache included.

Prints a Markdown table, and checks that Strata answers as it does with all experts in RAM.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from compare import BIN, CASES, Server, serve, text


@contextmanager
def held(parent: Path, limit_mib: int, model: Path, command: list[object]) -> Iterator[Server]:
    """Starts with none of the file in the system's cache."""
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    group = parent / f"tiers-{os.getpid()}"
    group.mkdir()
    limit = group / "memory.max" if (group / "memory.max").exists() else group / "memory.limit_in_bytes"
    limit.write_text(str(limit_mib << 20))
    try:
        with serve(["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs", *command]) as server:
            yield server
            server.process.terminate()
            server.process.wait()
    finally:
        group.rmdir()


def read_bytes(server: Server) -> int:
    return sum(int(Path(f"/proc/{pid}/io").read_text().split("read_bytes:")[1].split()[0]) for pid in server.pids())


def measure(server: Server, turns: range, figures: dict[str, list[tuple[float, float]]]) -> None:
    """Adds each round's tokens per second, and its megabytes from disk."""
    for case, rounds in figures.items():
        CASES[case](server, -1)
        for turn in turns:
            before = read_bytes(server)
            rounds.append((CASES[case](server, turn), (read_bytes(server) - before) / 1e6))


def greedy(server: Server) -> str:
    with server.post({"prompt": text(0.5, 400), "max_tokens": 48, "temperature": 0, "ignore_eos": True}) as reply:
        return str(json.load(reply)["choices"][0]["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("model", type=Path)
    parser.add_argument("cgroup", type=Path, help="a folder in which a cgroup with a memory limit can be made")
    parser.add_argument("limit_mib", type=int)
    parser.add_argument("--starts", type=int, default=2, help="of each server")
    parser.add_argument("--rounds", type=int, default=2, help="for each start, after one that warms up")
    arguments = parser.parse_args()
    common = ["--model", arguments.model, "--threads", len(os.sched_getaffinity(0)), "--parallel", 1]
    # With repacking, the peer would copy the weights out of their mapping, and be killed.
    peer = [arguments.llama_server, *common, "-c", 2048, "--no-repack", "--cache-ram", 0]
    ours: dict[str, list[tuple[float, float]]] = {"decode": [], "prefill": []}
    theirs: dict[str, list[tuple[float, float]]] = {"decode": [], "prefill": []}
    with tempfile.TemporaryDirectory() as folder:
        socket = ["--socket", f"{folder}/admin"]
        own = [BIN / "stratad", *common, *socket, "--max-context=2048", "--device=cpu", "--speculate=off"]
        own += ["--cache-ram=0", "--cache-disk=0"]
        with serve(own) as server:
            expected = greedy(server)
        for start in range(arguments.starts):
            turns = range(start * arguments.rounds, (start + 1) * arguments.rounds)
            with held(arguments.cgroup, arguments.limit_mib, arguments.model, own) as server:
                measure(server, turns, ours)
                assert greedy(server) == expected
                status = subprocess.check_output([BIN / "strata", *socket, "status"], text=True)
                print(*(line for line in status.splitlines() if "experts" in line), flush=True)
            with held(arguments.cgroup, arguments.limit_mib, arguments.model, peer) as server:
                measure(server, turns, theirs)
    print("| case | Strata | llama.cpp | ratio | MB read: Strata | llama.cpp |\n| --- | --- | --- | --- | --- | --- |")
    for case, rounds in ours.items():
        speed, read = (statistics.median(column) for column in zip(*rounds, strict=True))
        peer_speed, peer_read = (statistics.median(column) for column in zip(*theirs[case], strict=True))
        print(f"| {case} | {speed:.3g} | {peer_speed:.3g} | {speed / peer_speed:.2f} | {read:.0f} | {peer_read:.0f} |")


if __name__ == "__main__":
    main()
