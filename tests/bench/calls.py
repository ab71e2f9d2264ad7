#!/usr/bin/env python3
"""Decoding a call with and without the grammar that every answer with tools has, taking turns.

Usage: calls.py MODEL
"""

import json
import statistics
import sys
import tempfile
import urllib.request
from typing import Any

from compare import BIN, Server, serve

ROUNDS = 25
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("get_weather", "get_time")
]
TASK = "What is the weather in Paris, in London, in Rome and in Madrid?"


def answer(server: Server, **more: object) -> Any:
    body = {"messages": [{"role": "user", "content": TASK}], "tools": TOOLS, "temperature": 0, "max_tokens": 100}
    url, headers = f"http://127.0.0.1:{server.port}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body | more).encode(), headers)) as reply:
        return json.load(reply)


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", model, "--device=cpu", "--speculate=off", "--cache-disk=0", "--socket", f"{folder}/admin"]
        with serve([BIN / "stratad", *flags]) as server:
            ratios = []
            for _ in range(ROUNDS):
                held = answer(server)
                # `ignore_eos` lifts the grammar.
                free = answer(server, ignore_eos=True, max_tokens=held["timings"]["predicted_n"])
                calls = [each["choices"][0]["message"]["tool_calls"][0]["function"] for each in (held, free)]
                assert calls[0] == calls[1]
                ratios.append(held["timings"]["predicted_per_second"] / free["timings"]["predicted_per_second"])
    low, median, high = statistics.quantiles(ratios)
    print(f"{median:.3f} times as fast with the grammar; half of the rounds are within {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
