"""Times the first token of two turns on a long history. From tests/: python -m api.cache_speed [MODEL]"""

import sys
import time

from harness import Daemon

HISTORY_TOKENS = 8000


def time_turn(daemon: Daemon, messages: list[dict[str, str]]) -> float:
    """Adds the answer to the messages, and returns the seconds until its first word reached the client."""
    asked = time.perf_counter()
    reply = daemon.post("/v1/chat/completions", {"messages": messages, "max_tokens": 16, "stream": True})
    events = [(time.perf_counter() - asked, event) for event in reply.events()]
    words = [(at, text) for at, event in events if (text := event["choices"][0]["delta"].get("content"))]
    messages.append({"role": "assistant", "content": "".join(text for _, text in words)})
    timings = events[-1][1]["timings"]
    print(f"{words[0][0]:.3f} s: {timings['prompt_n']} tokens computed, {timings['cache_n']} cached")
    return words[0][0]


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0") -> None:
    with Daemon(model, wrapped=False) as daemon:
        daemon.ready(600)
        notes = ""
        while len(daemon.post("/tokenize", {"content": notes}).json()["tokens"]) < HISTORY_TOKENS:
            notes += f"Shelf {len(notes)} holds box {len(notes) * 7}. "
        messages = [{"role": "user", "content": f"{notes}Which box is on shelf 0?"}]
        first = time_turn(daemon, messages)
        messages.append({"role": "user", "content": "And which box is on the last shelf?"})
        print(f"{first / time_turn(daemon, messages):.0f} times sooner")


if __name__ == "__main__":
    main(*sys.argv[1:])
