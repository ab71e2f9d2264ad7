#!/usr/bin/env python3
"""Strata and llama-server on the same GGUF files and threads, taking turns under one client. Use an idle machine.

Prints a Markdown table. Flags after `--` go to stratad.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

BIN = Path(os.environ.get("STRATA_BIN", Path(__file__).resolve().parents[2] / "target/release"))
MANUAL = " ".join(" ".join(topics.values()).split())


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    start_seconds: float = 0

    def post(self, body: object) -> Any:
        url, headers = f"http://127.0.0.1:{self.port}/v1/completions", {"Content-Type": "application/json"}
        return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))

    def generate(self, prompt: str, tokens: int) -> tuple[float, float]:
        """Tokens per second of the prompt, and of the answer after its first token."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        times = [time.perf_counter()]
        with self.post(body | {"stream_options": {"include_usage": True}}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    last = line
        usage = json.loads(last[6:])["usage"]
        assert usage["completion_tokens"] == tokens
        return usage["prompt_tokens"] / (times[1] - times[0]), (tokens - 1) / max(times[-1] - times[1], 1e-9)

    def pids(self) -> list[int]:
        pid = self.process.pid
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return [pid, *map(int, children)]

    def peak_mib(self) -> float:
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in self.pids()]
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


@contextmanager
def serve(
    command: list[object], ask: Callable[[Server], object] = lambda server: server.generate("Hello", 1)
) -> Iterator[Server]:
    """Waits until the server answers `ask`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start, words = time.perf_counter(), [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        server = Server(process, port)
        try:
            while not server.start_seconds:
                try:
                    ask(server)
                    server.start_seconds = time.perf_counter() - start
                except urllib.error.URLError:
                    time.sleep(0.02)
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(log.read().decode())
            yield server
        finally:
            process.kill()


def text(seed: float, characters: int) -> str:
    """No two seeds begin alike, so that no prompt is cached by chance."""
    return f"{seed}: " + MANUAL[random.Random(seed).randrange(len(MANUAL) - characters) :][:characters]


def four_streams(server: Server, turn: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: server.generate(text(turn + stream / 4, 120), 96), range(4)))
    return 4 * 96 / (time.perf_counter() - start)


CASES: dict[str, Callable[[Server, int], float]] = {
    "decode": lambda server, turn: server.generate(text(turn, 120), 128)[1],
    "prefill": lambda server, turn: server.generate(text(100 + turn, 3600), 1)[0],
    "deep": lambda server, turn: server.generate(text(-1, 30_000) + text(turn, 60), 64)[1],
    "batch": four_streams,
}


def measure(arguments: argparse.Namespace, model: Path, case: str) -> Iterator[tuple[str, float, float, float]]:
    """The name of each figure, Strata's, the peer's, and how many times better Strata's is."""
    slots = 4 if case == "batch" else 1
    common = ["--model", model, "--threads", arguments.threads, "--parallel", slots]
    # The peer is faster at depth without its flash attention.
    peer = [arguments.llama_server, *common, "-c", 16384, *(["-fa", "off"] if case == "deep" else [])]
    with tempfile.TemporaryDirectory() as folder:
        own = [BIN / "stratad", *common, "--max-context=16384", "--device=cpu", "--speculate=off", "--cache-disk=0"]
        # Both start with the file in the system's cache.
        subprocess.run(["cat", model], stdout=subprocess.DEVNULL, check=True)
        with serve(peer) as theirs, serve([*own, "--socket", f"{folder}/admin", *arguments.flags]) as ours:
            if case == "start":
                yield "start, s", ours.start_seconds, theirs.start_seconds, theirs.start_seconds / ours.start_seconds
                for server in ours, theirs:
                    CASES["prefill"](server, 0)
                yield "memory, MiB", ours.peak_mib(), theirs.peak_mib(), theirs.peak_mib() / ours.peak_mib()
                return
            turns = [[CASES[case](server, turn) for server in (ours, theirs)] for turn in range(arguments.rounds + 1)]
    strata, llama, ratio = (
        statistics.median(column) for column in zip(*[(a, b, a / b) for a, b in turns[1:]], strict=True)
    )
    yield case, strata, llama, ratio


def plot(bars: list[tuple[str, float]]) -> str:
    """An SVG with a bar for each ratio."""
    unit, height = 400 / max(1, *(ratio for _, ratio in bars)), 24 * len(bars) + 50
    parts = [f'<rect width="720" height="{height}" fill="white"/>']
    for row, (name, ratio) in enumerate(bars):
        y = 24 * row + 12
        parts.append(f'<text x="240" y="{y + 13}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="250" y="{y}" width="{unit * ratio:.0f}" height="17" fill="#2f6f9f"/>')
        parts.append(f'<text x="{256 + unit * ratio:.0f}" y="{y + 13}">{ratio:.2f}×</text>')
    parts.append(f'<path d="M{250 + unit:.0f} 4V{height - 32}" stroke="#c33" stroke-width="2"/>')
    parts.append(f'<text x="{250 + unit:.0f}" y="{height - 14}" text-anchor="middle" fill="#c33">llama.cpp</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" font-family="sans-serif" font-size="13"'
    return f"<svg {frame}>\n" + "\n".join(parts) + "\n</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("runs", nargs="+", metavar="FILE[:CASE,...]", help=f"of {', '.join(CASES)} and start")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--plot", type=Path, help="write an SVG")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, bars = parser.parse_args(sys.argv[1:split], argparse.Namespace(flags=sys.argv[split + 1 :])), []
    print("| model | case | Strata | llama.cpp | ratio |\n| --- | --- | --- | --- | --- |")
    for file, _, cases in (run.partition(":") for run in arguments.runs):
        for case in (cases or "decode,prefill").split(","):
            for name, ours, theirs, ratio in measure(arguments, Path(file), case):
                print(f"| {Path(file).stem} | {name} | {ours:.4g} | {theirs:.4g} | {ratio:.2f} |", flush=True)
                bars.append((f"{Path(file).stem} {name.split(',')[0]}", ratio))
    if arguments.plot:
        arguments.plot.write_text(plot(bars))


if __name__ == "__main__":
    main()
