#!/usr/bin/env python3
"""How closely Strata's log-probabilities follow llama-server's on one GGUF, along llama-server's own answer.

Usage: agree.py LLAMA_SERVER FILE PROMPT_TOKENS...
"""

import json
import random
import statistics
import sys
import tempfile
from typing import Any

from compare import BIN, Server, serve

STEPS = 60


def complete(server: Server, prompt: list[int], tokens: int, **more: Any) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "logprobs": 20, "ignore_eos": True, **more}
    with server.post(body) as reply:
        return json.load(reply)["choices"][0]["logprobs"]


def main(llama_server: str, model: str, *lengths: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        serve([llama_server, "--model", model, "--parallel", 1, "-c", 8192]) as theirs,
        serve([BIN / "stratad", "--model", model, "--cache-disk=0", "--socket", f"{folder}/admin"]) as ours,
    ):
        for length in map(int, lengths):
            prompt, errors, same = random.Random(length).choices(range(500), k=length), [], 0
            for step in complete(theirs, prompt, STEPS, temperature=1, seed=1)["content"]:
                top, best = (
                    complete(ours, prompt, 1, return_tokens_as_token_ids=True)["top_logprobs"][0],
                    step["top_logprobs"][0],
                )
                errors.append(abs(top.get(f"token_id:{best['id']}", min(top.values())) - best["logprob"]))
                same += max(top, key=top.get) == f"token_id:{best['id']}"
                prompt.append(step["id"])
            middle, mean = statistics.median(errors), statistics.mean(errors)
            print(
                f"after {length}: the same best token {same} of {len(errors)} times, off by {middle:.3f} (mean {mean:.3f})"
            )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
