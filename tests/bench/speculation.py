#!/usr/bin/env python3
"""Greedy decoding with `--speculate auto` and `off`, taking turns, on a rewrite and on new text.

Usage: speculation.py MODEL
"""

import json
import statistics
import sys
import tempfile
import urllib.request
from functools import partial

from compare import BIN, Server, serve, text

SUBJECTS = ["a lighthouse keeper", "how tides work", "the history of bread", "a lost dog", "why the sky is blue"]
TASKS = {
    "rewrite": [f"Copy this text exactly, but write 'item' for 'object':\n\n{text(n, 1200)}" for n in range(5)],
    "new text": [f"Write a long essay about {subject}." for subject in SUBJECTS],
}


def answer(prompt: str, server: Server) -> tuple[str, float]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 250, "temperature": 0}
    url, headers = f"http://127.0.0.1:{server.port}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        found = json.load(reply)
    return found["choices"][0]["message"]["content"], found["timings"]["predicted_per_second"]


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        off, auto = (
            serve(
                [
                    BIN / "stratad",
                    "--model",
                    model,
                    "--device=cpu",
                    "--cache-disk=0",
                    "--speculate",
                    mode,
                    "--socket",
                    f"{folder}/{mode}",
                ]
            )
            for mode in ("off", "auto")
        )
        with off as plain, auto as speculating:
            for task, prompts in TASKS.items():
                ratios = []
                for prompt in prompts:
                    (expected, slow), (found, fast) = map(partial(answer, prompt), (plain, speculating))
                    assert found == expected
                    ratios.append(fast / slow)
                print(
                    f"{task}: {statistics.median(ratios):.2f} times as fast, from {min(ratios):.2f} to {max(ratios):.2f}"
                )


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
