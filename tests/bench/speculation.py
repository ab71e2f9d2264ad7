#!/usr/bin/env python3
"""Greedy decoding with `--speculate auto` and `off`, taking turns, on a rewrite and on new text."""

import argparse
import json
import math
import statistics
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from compare import BIN, Server, serve, text

SUBJECTS = ["a lighthouse keeper", "how tides work", "the history of bread", "a lost dog", "why the sky is blue"]
FORMS = ["essay", "story", "letter", "lecture", "news report", "speech", "diary entry"]
TASKS = {
    "rewrite": lambda n: f"Copy this text exactly, but write 'item' for 'object':\n\n{text(n, 800)}",
    "new text": lambda n: f"Write a long {FORMS[n % len(FORMS)]} about {SUBJECTS[n % len(SUBJECTS)]}.",
}


def answer(server: Server, tokens: int, prompt: str) -> tuple[str, float]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    url, headers = f"http://127.0.0.1:{server.port}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        found = json.load(reply)
    return found["choices"][0]["message"]["content"], found["timings"]["predicted_ms"]


def answers(server: Server, prompts: list[str]) -> tuple[list[str], float]:
    """And the time that they took together. Their prompts are cached first, so that they start at the same time."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(partial(answer, server, 1), prompts))
        found = list(pool.map(partial(answer, server, 128), prompts))
    return [content for content, _ in found], max(time for _, time in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--streams", type=int, default=1, help="requests at the same time")
    parser.add_argument("--task", choices=TASKS, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [BIN / "stratad", "--model", arguments.model, "--device=cpu", "--cache-disk=0"]
        servers = {
            mode: stack.enter_context(serve([*command, "--speculate", mode, "--socket", f"{folder}/{mode}"]))
            for mode in ("off", "auto")
        }
        for task in arguments.task or TASKS:
            logs = []
            for turn in range(arguments.rounds):
                prompts = [TASKS[task](turn * arguments.streams + stream) for stream in range(arguments.streams)]
                found = {mode: answers(servers[mode], prompts) for mode in sorted(servers, reverse=turn % 2 == 1)}
                assert found["auto"][0] == found["off"][0]
                logs.append(math.log(found["off"][1] / found["auto"][1]))
            mean, margin = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
            low, ratio, high = (math.exp(mean + side * margin) for side in (-1, 0, 1))
            print(f"{task}: {ratio:.3f} times as fast; two standard errors give {low:.3f} to {high:.3f}", flush=True)


if __name__ == "__main__":
    main()
