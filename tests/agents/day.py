"""One agent's day: an edit, an engine crash in mid-answer, and reading until it must compact its history.

Usage, in a network namespace of its own: python -m agents.day AGENT PROGRAM FOLDER
"""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from api.replay import IM_END, XML_TEMPLATE, Replay, copy_model, edit_json
from harness import Daemon, wait_for
from harness.asking import generating

CONTEXT = 65536
SUMMARY = "The greeting is mended, and the notes hold nothing new."
LAST_WORDS = "All is done."
PATCH = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Helo\n+Hello\n*** End Patch"


def call(name: str, **arguments: str) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@dataclass
class Agent:
    config: str
    """Below the home folder."""
    arguments: list[str]
    edit: list[str]
    shell: Callable[[str], str]
    compaction: str
    """Words of its request for a summary."""


AGENTS = {
    "codex": Agent(
        ".codex/config.toml",
        ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"],
        [call("apply_patch", input=PATCH)],
        lambda command: call("exec_command", cmd=command),
        "CONTEXT CHECKPOINT COMPACTION",
    ),
    "opencode": Agent(
        ".config/opencode/opencode.json",
        ["run", "--title", "Greeting"],
        [
            call("read", filePath="greeting.txt"),
            call("edit", filePath="greeting.txt", oldString="Helo", newString="Hello"),
        ],
        lambda command: call("bash", command=command, description="Read the notes"),
        "summar",
    ),
}


class Model:
    """Shows each prompt that the agent sends, and answers as it is told."""

    def __init__(self, daemon: Daemon, agent: subprocess.Popen[bytes]):
        self.daemon = daemon
        self.agent = agent
        self.replay = Replay(daemon)
        self.answers: dict[int, list[int]] = {}

    def prompts(self) -> Iterator[str]:
        while True:
            wait_for(lambda: len(self.daemon.jobs()) > len(self.answers) or self.agent.poll() is not None, "a request")
            assert self.agent.poll() is None, "the agent gave up"
            yield self.replay.prompt()

    def says(self, text: str, ends: bool = True) -> None:
        tokens = self.replay.tokenize(f"Let me see.\n</think>\n\n{text}")
        self.answers[self.replay.job()["sampling"]["seed"]] = tokens + [IM_END] * ends
        self.daemon.script(answers=self.answers)


def work(agent: Agent, model: Model, project: Path) -> None:
    prompts = model.prompts()
    last = ""
    for step in agent.edit:
        last = next(prompts)
        model.says(step)

    before = next(prompts)
    assert before.startswith(last) and (project / "greeting.txt").read_text() == "Hello\n", before[-2000:]
    model.says("I was about to", ends=False)
    generating(model.daemon)
    os.kill(model.daemon.starts()[-1], signal.SIGKILL)

    for count, prompt in enumerate(prompts):
        if agent.compaction in prompt.rpartition("<|im_start|>user")[2]:
            break
        assert count < 30 and prompt.startswith(before), prompt[-2000:]
        model.says(agent.shell(f"seq {count}000 {count}999"))
        before = prompt
    model.says(SUMMARY)

    after = next(prompts)
    assert SUMMARY in after and len(after) < len(before)
    model.says(LAST_WORDS)


def raise_loopback() -> None:
    set_flags, is_up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", is_up))


def main(name: str, program: str, folder: Path) -> None:
    raise_loopback()
    agent = AGENTS[name]
    weights = copy_model(folder)
    edit_json(weights / "config.json", lambda config: config.update(max_position_embeddings=CONTEXT))
    (project := folder / "project").mkdir()
    (project / "greeting.txt").write_text("Helo\n")
    home = {"HOME": str(folder), "XDG_DATA_HOME": str(folder / "data")}
    with Daemon(
        weights, "--chat-template", XML_TEMPLATE, "--model-name=tiny", script={"answers": {}}, env=home
    ) as daemon:
        (config := folder / agent.config).parent.mkdir(parents=True)
        config.write_text(daemon.ready().admin("connect", name))
        with open(folder / "output", "wb") as output:
            process = subprocess.Popen(
                [program, *agent.arguments, "Mend the greeting."],
                cwd=project,
                env={"PATH": os.environ["PATH"], "PWD": str(project), **home},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            work(agent, Model(daemon, process), project)
            assert process.wait(60) == 0
        finally:
            process.kill()
            print(printed := (folder / "output").read_text(), daemon.log())
    assert LAST_WORDS in printed and "metadata" not in printed


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
