#!/usr/bin/env python3
"""Texts embedded each second by Strata and by llama-server, on the same GGUF and threads. Use an idle machine."""

import argparse
import json
import math
import os
import re
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from compare import BIN, Server, serve, text

# Characters in a text, texts in a request, requests, and how many of those are sent at once.
CASES = {
    "Sentences, 64 a request": (100, 64, 4, 1),
    "Passages, 16 a request": (700, 16, 4, 1),
    "Sentences, one a request, from 8 clients": (100, 1, 192, 8),
    "Sentences, one after another": (100, 1, 96, 1),
}


def prose(seed: int, characters: int) -> str:
    """Without the manual's tables, in which each character is a token."""
    return " ".join(re.findall(r"[a-zA-Z0-9]+[.,]?", text(seed, 4 * characters)))[:characters]


def embed(server: Server, texts: list[str]) -> list[list[float]]:
    url, body = f"http://127.0.0.1:{server.port}/v1/embeddings", json.dumps({"input": texts}).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return [item["embedding"] for item in json.load(reply)["data"]]


def measure(server: Server, requests: list[list[str]], clients: int) -> tuple[float, list[list[float]]]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        vectors = [vector for answer in pool.map(lambda texts: embed(server, texts), requests) for vector in answer]
    return len(vectors) / (time.perf_counter() - start), vectors


def race(ours: Server, theirs: Server, case: tuple[int, int, int, int], rounds: int) -> str:
    characters, batch, count, clients = case
    figures, cosine = [], 1.0
    for turn in range(rounds + 1):
        seeds = [range((turn * count + at) * batch, (turn * count + at + 1) * batch) for at in range(count)]
        requests = [[prose(seed, characters) for seed in each] for each in seeds]
        (own, first), (peer, second) = (measure(server, requests, clients) for server in (ours, theirs))
        figures.append((own, peer, own / peer))
        cosine = min(cosine, *(1 - math.dist(a, b) ** 2 / 2 for a, b in zip(first, second, strict=True)))
    own, peer, ratio = (statistics.median(column) for column in zip(*figures[1:], strict=True))
    return f"{own:.0f} | {peer:.0f} | {ratio:.2f} | {cosine:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    arguments = parser.parse_args()
    common = ["--model", arguments.model, "--threads", arguments.threads]

    def ask(server: Server) -> object:
        return embed(server, ["Hello"])

    print("| case | Strata | llama.cpp | ratio | least cosine |\n| --- | --- | --- | --- | --- |")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve([arguments.llama_server, *common, "--embeddings"], ask) as theirs,
        serve([BIN / "stratad", *common, "--socket", f"{folder}/admin"], ask) as ours,
    ):
        for name, case in CASES.items():
            print(f"| {name} | {race(ours, theirs, case, arguments.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
