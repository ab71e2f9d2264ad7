#!/usr/bin/env python3
"""What stratad asks of a 12 GB card for a full-size Flash-Next, and the speeds that this implies. Needs no GPU.

Every count comes from the stand-in driver's trace of the real programs. Exits 1 if one misses its goal.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "cuda")]

from card import cost_model
from card.speed import chat, gpu_stats
from harness import Daemon
from harness.engine import run
from stand_in import driver, split_at_load

LAYERS = 48
CHAT = "/v1/chat/completions"
RTX_5070 = {"capability": 120, "version": 12080, "multiprocessors": 48, "taken_mib": 1024}
STATE_BYTES = 118e6
"""Which a decode pass reads and writes."""
PCIE_EVENTS = {"upload", "pageable-upload", "download", "input", "result", "shared"}


@dataclass
class Pass:
    """The driver's events up to a pass's results. The replay after a draft's check belongs to it too."""

    rows: int = 0
    kernels: int = 0
    graphs: int = 0
    waits: int = 0
    pcie_bytes: int = 0
    result_bytes: int = 0
    cpu_experts: int = 0
    held: list[int] = field(default_factory=list)
    """The experts that the GPU had, in each layer that ran."""

    def add(self, kind: str, detail: str) -> None:
        self.kernels += kind == "kernel"
        self.graphs += kind == "graph-launch"
        self.waits += kind == "wait"
        if kind in PCIE_EVENTS:
            self.pcie_bytes += int(detail)
        if kind == "route":
            self.rows = int(detail)
        if kind == "left":
            self.cpu_experts += int(detail)
        if kind == "held":
            self.held.append(int(detail))


def parse(lines: list[str]) -> list[Pass]:
    """The last has only what came after the last results."""
    passes = [Pass()]
    for line in lines:
        _, kind, *details = line.split()
        # A prompt's earlier passes have no results.
        if kind == "input" and len(passes[-1].held) == LAYERS:
            passes.append(Pass())
        latest = passes[-1]
        latest.add(kind, details[0] if details else "")
        if kind == "result" and latest.held:
            latest.result_bytes = int(details[0])
            passes.append(Pass())
        elif len(passes) > 1 and (kind == "result" or "replay_recurrences" in details):
            passes[-2].kernels += latest.kernels
            latest.kernels = 0
    return passes


def whole(passes: list[Pass]) -> list[Pass]:
    """Without those of the MTP layer."""
    return [one for one in passes if len(one.held) > 1]


def cached(passes: list[Pass]) -> float:
    """In each layer. A slot is empty while its expert is replaced, so the most that a layer had counts."""
    layers = list(zip(*(one.held for one in passes), strict=True))
    return sum(map(max, layers)) / len(layers)


class Server:
    def __init__(self, daemon: Daemon, trace: Path):
        self.daemon = daemon
        self.trace = trace.open()
        # Only the dense weights go up from memory that is not pinned.
        self.dense_bytes = sum(int(event[2]) for event in split_at_load(trace)[1] if event[1] == "pageable-upload")
        self.passes()

    def passes(self) -> list[Pass]:
        """Those since the last call, once the uploads have ended."""
        gpu_stats(self.daemon)
        text = ""
        while True:
            time.sleep(0.5)
            if not (more := self.trace.read()):
                return parse(text.splitlines())
            text += more

    def ask(self, messages: list[dict[str, str]], tokens: int, **more: Any) -> None:
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": 1, **more}
        reply = self.daemon.post(CHAT, body)
        assert reply.status == 200, reply.text


class Counts:
    def __init__(self, folder: Path):
        self.folder = folder
        self.model = folder / "flash-next.gguf"
        self.missed: list[str] = []
        common = ["--layers", str(LAYERS), "--sparse"]
        run("strata-lab", "generate", "flash-next", self.model, *common, "--shared-experts")
        run("strata-lab", "generate", "flash-next", folder / "mtp-flash-next.gguf", *common, "--mtp", "--experts=Q4_K")
        facts = json.loads(run("strata", "inspect", self.model, "--json"))
        self.expert_bytes = facts["expert_bytes"] / LAYERS / facts["experts"]

    @contextlib.contextmanager
    def serve(self, gib: list[int], *flags: str) -> Iterator[Server]:
        """The experts stay in the file whatever the machine's RAM, so that every machine gives the same counts."""
        with tempfile.TemporaryDirectory(dir=self.folder) as own:
            trace = Path(own, "trace")
            sizes = ",".join(str(size << 10) for size in gib)
            env = driver(count=1, trace=trace, cards=len(gib), vram_mib=sizes, **RTX_5070)
            flags = ("--mmap-experts", "--cache-dir", own, *flags)
            with Daemon(self.model, *flags, env=env, wrapped=False) as daemon:
                daemon.reply_seconds = 900
                device = daemon.ready(300).status()["device"]
                assert device.startswith("CUDA"), device
                yield Server(daemon, trace)

    def show(self, name: str, count: float, goal: float, at_least: bool = False) -> None:
        is_met = count >= goal if at_least else count <= goal
        print(f"{name:<58}{count:>9.{0 if count % 1 == 0 else 1}f}  {'>=' if at_least else '<='} {goal:<7g}", end="")
        print("" if is_met else "MISSED", flush=True)
        if not is_met:
            self.missed.append(name)

    def prompt(self, server: Server, tokens: int, pcie_goal: float, cpu_goal: float) -> None:
        """The second token's pass starts the refill."""
        server.ask(chat(tokens), 2)
        passes = server.passes()
        *own, _ = whole(passes)
        assert sum(one.rows for one in own) == tokens
        pcie_bytes = sum(one.pcie_bytes for one in passes)
        cpu_bytes = sum(one.cpu_experts for one in own) * self.expert_bytes
        self.show(f"Prompt of {tokens:,}: PCIe MB a token", pcie_bytes / tokens / 1e6, pcie_goal)
        self.show("  MB a token that the CPU reads", cpu_bytes / tokens / 1e6, cpu_goal)
        seconds = sum(self.seconds(one) for one in own)
        seconds += cost_model.prompt_seconds(0, pcie_bytes - sum(one.pcie_bytes for one in own))
        print(f"  passes of {[one.rows for one in own]} tokens; modelled: {tokens / seconds:,.0f} tokens/s")

    def seconds(self, one: Pass) -> float:
        return cost_model.prompt_seconds(one.rows, one.pcie_bytes, one.cpu_experts * self.expert_bytes)

    def prompt_beside_stream(self, server: Server, tokens: int) -> None:
        body = {"messages": chat(24), "max_tokens": 1000, "ignore_eos": True, "seed": 1, "stream": True}
        stream = server.daemon.post(CHAT, body)
        events = stream.events()
        for _ in range(2):
            next(events)
        server.ask(chat(tokens, seed=1), 2)
        stream.close()
        passes = server.passes()
        own = [one for one in whole(passes) if one.rows > 128]
        assert all(one.result_bytes for one in own), "a pass gave the stream no token"
        pcie_bytes = sum(one.pcie_bytes for one in passes[passes.index(own[0]) :])
        self.show(f"Prompt of {tokens:,} beside a stream: PCIe MB a token", pcie_bytes / tokens / 1e6, 15)
        self.show(
            "  MB a token that the CPU reads", sum(one.cpu_experts for one in own) * self.expert_bytes / tokens / 1e6, 0
        )
        self.show("  the stream's longest wait, in modelled seconds", max(map(self.seconds, own)), 3)

    def decode(self, server: Server) -> None:
        """All logits are 0, so the bias decides how often a draft is right."""
        server.ask(chat(4096), 40, temperature=1, top_k=2, top_p=1, logit_bias={"0": 1.5})
        _, *passes = whole(server.passes())
        assert sum(one.rows for one in passes) > 39, "no draft was wrong"
        self.show("Decode at 4,096: cached experts a layer", cached(passes), 62, at_least=True)
        kernels = max(one.kernels for one in passes)
        graphs = max(one.graphs for one in passes)
        waits = max(one.waits for one in passes)
        assert graphs >= LAYERS, "no pass went out as graphs"
        self.show("  kernels a pass", kernels, 700)
        self.show("  graph launches a pass", graphs, 50)
        self.show("  waits a pass", waits, 49)
        self.show("  rows computed to check three drafts", max(one.rows for one in passes), 4)

        vram_bytes = server.dense_bytes + 2 * STATE_BYTES
        missed_bytes = LAYERS * 10 * (1 - cost_model.HIT_RATE) * self.expert_bytes
        plain = cost_model.decode_seconds(vram_bytes, missed_bytes, kernels, waits)
        check = cost_model.decode_seconds(
            vram_bytes + STATE_BYTES, cost_model.MISSES_OF_FOUR_ROWS * missed_bytes, kernels, waits
        )
        drafted = cost_model.TOKENS_FROM_FOUR_ROWS / (check + cost_model.DRAFTING_MILLISECONDS / 1e3)
        print(f"  modelled: {drafted:.0f} tokens/s with the MTP layer, and {1 / plain:.0f} without")

    def other_cards(self, gib: list[int], goal: int) -> None:
        """These goals leave out the MTP layer, whose experts take a fiftieth of the cache."""
        with self.serve(gib, "--speculate=lookup") as server:
            server.ask(chat(20), 2)
            last = whole(server.passes())[-len(gib) :]
        name = " + ".join(map(str, gib))
        slots = sum(max(one.held) * len(one.held) for one in last) / LAYERS
        self.show(f"{name} GB, without MTP: cached experts a layer", slots, goal, at_least=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the longest prompts, which take minutes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = Counts(Path(folder))
        with counts.serve([12]) as server:
            assert "drafts come from the MTP layer" in server.daemon.log()
            counts.show("Context", server.daemon.status()["max_context"], 262_144, at_least=True)
            counts.prompt(server, 300, 95, 95)
            counts.prompt(server, 4096, 14.5, 0)
            if not arguments.quick:
                counts.prompt(server, 32_768, 7.5, 0)
                counts.prompt_beside_stream(server, 32_768)
        # Drafts of a fixed length, since the times that usually decide it mean nothing here.
        with counts.serve([12], "--speculate=mtp", "--mtp=3") as server:
            counts.decode(server)
        with counts.serve([8], "--speculate=lookup") as server:
            server.ask(chat(4096), 1)
            counts.show("8 GB, without MTP: passes for a prompt of 4,096", len(whole(server.passes())), 1)
        for gib, goal in ([8], 24), ([16], 98), ([24], 174), ([12, 12], 155):
            counts.other_cards(gib, goal)
    return 1 if counts.missed else 0


if __name__ == "__main__":
    sys.exit(main())
