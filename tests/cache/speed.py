"""What the prefix cache saves an agent. From tests/: python -m cache.speed [MODEL]

Exits 1 if a goal is missed.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import Daemon

from .agent import TOOLS, Messages, opening, stop, tool_step

HISTORY_TOKENS = 8000
TURNS = 50
MIN_RESTART_RATIO = 30
MAX_COMPUTED_RATIO = 1.05
CHAT = "/v1/chat/completions"


def notes(tokens: int, seed: object) -> str:
    """About so many tokens."""
    dice = random.Random(str(seed))
    return " ".join(f"Shelf {dice.randrange(1000)} holds box {dice.randrange(1000)}." for _ in range(tokens // 13))


def time_turn(name: str, daemon: Daemon, messages: Messages) -> float:
    """Adds the answer and a question to the messages. Returns the seconds until the first word reached the client."""
    asked = time.perf_counter()
    reply = daemon.post(CHAT, {"messages": messages, "max_tokens": 16, "temperature": 0, "stream": True})
    events = [(time.perf_counter() - asked, event) for event in reply.events()]
    words = [(at, text) for at, event in events if (text := event["choices"][0]["delta"].get("content"))]
    messages.append({"role": "assistant", "content": "".join(text for _, text in words)})
    messages.append({"role": "user", "content": f"And which box is on shelf {len(messages)}?"})
    timings = events[-1][1]["timings"]
    print(f"{name}: {words[0][0]:.3f} s, {timings['prompt_n']} tokens computed, {timings['cache_n']} cached")
    return words[0][0]


def forget(folder: Path) -> None:
    """Has the system drop its copies of the files, as a reboot would."""
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str, folder: Path) -> float:
    """How many times sooner the first token comes than it did at first."""
    messages = opening(HISTORY_TOKENS, write=notes)
    with Daemon(model, "--cache-dir", folder, wrapped=False) as daemon:
        cold = time_turn("first turn", daemon.ready(600), messages)
        print(f"  {cold / time_turn('from RAM', daemon, messages):.0f} times sooner")
        stop(daemon)
        ratio = cold / time_turn("after a restart", daemon.start().ready(600), messages)
        print(f"  {ratio:.0f} times sooner")
        stop(daemon)
        forget(folder)
        print(f"  {cold / time_turn('after a reboot', daemon.start().ready(600), messages):.0f} times sooner")
    return ratio


class Session:
    """Counts the tokens that were computed, and those that no earlier prompt began with."""

    def __init__(self, daemon: Daemon):
        self.daemon = daemon
        self.lengths: dict[str, int] = {}
        self.computed = 0
        self.new = 0

    def ask(self, thread: str, messages: Messages, **more: Any) -> None:
        """The messages go on from the thread's last."""
        usage = self.daemon.post(CHAT, {"messages": messages, "max_tokens": 8, **more}).json()["usage"]
        self.computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        self.new += usage["prompt_tokens"] - self.lengths.get(thread, 0)
        self.lengths[thread] = usage["prompt_tokens"]


def replay(model: str, folder: Path) -> float:
    """A main agent, a title after every fifth turn, and two subagents. RAM holds half of what they leave."""
    with Daemon(model, "--cache-dir", folder, "--cache-ram", "300MiB", wrapped=False) as daemon:
        session = Session(daemon.ready(600))
        messages = opening(2000, "main", notes)
        for turn in range(TURNS):
            session.ask("main", messages, tools=TOOLS)
            if turn % 5 == 4:
                session.ask(f"title {turn}", opening(80, turn, notes))
                messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": notes(40, turn)}]
            else:
                messages = tool_step(messages, notes(80, turn))
            if turn in (15, 35):
                delegated = opening(1200, ("subagent", turn), notes)
                for step in range(6):
                    session.ask(f"subagent {turn}", delegated, tools=TOOLS)
                    delegated = tool_step(delegated, notes(80, (turn, step)))
    print(f"{TURNS} turns, to {session.lengths['main']} tokens: {session.computed} computed, {session.new} new")
    return session.computed / session.new


def main(model: str = "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0") -> int:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        sooner = restart(model, Path(folder, "restart"))
        computed = replay(model, Path(folder, "replay"))
    print(f"restart {sooner:.0f}x (goal {MIN_RESTART_RATIO}); computed {computed:.3f}x (goal {MAX_COMPUTED_RATIO})")
    return int(sooner < MIN_RESTART_RATIO or computed > MAX_COMPUTED_RATIO)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
