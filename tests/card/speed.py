"""The stages that measure. A generated model's routing is close to uniform, so its hit rate is the cached share."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import random
import string
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Daemon, wait_for
from harness.engine import run

from . import cost_model
from .machine import available_bytes
from .stage import Settings, emit, lines_of, record, serve, starting

CACHED_SHARE = 0.11
"""What a 12 GB card holds of Qwen3.8-Flash-Next's experts."""
THREADS = 6
LAYERS = 48
LAYER_BYTES = 1.2e9
SPARE_BYTES = 9e9
"""The file, and what the engine needs beside the experts."""
DECODE_SECONDS = 10

Facts = dict[str, Any]
"""From `strata inspect`."""


def compare(name: str, measured: float, assumed: float) -> None:
    record(f"the cost model's {name}", measured=float(f"{measured:.3g}"), assumed=assumed)


def rates(settings: Settings) -> None:
    starting("the rates of launches, uploads and products")
    found = {}
    for line in lines_of(settings.lab("rates", threads_flag(), *(["--small"] if settings.small else []))):
        emit(line)
        found[line["name"]] = line
    uploads = found["uploads"]
    launches = found["launches"]
    compare(
        "PCIe GB/s", uploads["pinned_gb_per_second"] or uploads["unpinned_gb_per_second"], cost_model.PCIE_GB_PER_SECOND
    )
    compare("VRAM GB/s", found["dense weights in Q4_K"]["gb_per_second"], cost_model.VRAM_GB_PER_SECOND)
    compare("CPU GB/s", found["experts on the CPU"]["gb_per_second"], cost_model.CPU_GB_PER_SECOND)
    compare("microseconds a kernel", launches["graph_kernel_microseconds"], cost_model.KERNEL_MICROSECONDS)
    compare("microseconds a wait", launches["round_trip_microseconds"], cost_model.WAIT_MICROSECONDS)


def generate(settings: Settings, name: str, layers: int, *flags: str) -> Path:
    sizes = ["--small", "--expert-count=100"] if settings.small else []
    return settings.generate(name, "flash-next", f"--layers={layers}", *sizes, *flags)


@contextlib.contextmanager
def flash_next(settings: Settings, layers: int) -> Iterator[Path]:
    """Every layer reads its experts from the same place in the file, so a mapping keeps that in the page cache."""
    model = generate(settings, f"flash-next-{layers}", layers, "--shared-experts")
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ):
        yield model


def timed_layers(settings: Settings) -> int:
    affordable = int((available_bytes() - SPARE_BYTES) / LAYER_BYTES) // 4 * 4
    return settings.layers or (4 if settings.small else max(4, min(LAYERS, affordable)))


def threads_flag() -> str:
    return f"--threads={min(THREADS, len(os.sched_getaffinity(0)))}"


def chat(tokens: int, seed: int = 0) -> list[dict[str, str]]:
    """A generated model has a token for each byte. A longer chat starts with a system message, as an agent's does."""
    template_tokens = 19 if tokens <= 2000 else 29
    dice = random.Random(f"{tokens} {seed}")
    text = "".join(dice.choices(string.ascii_letters + string.punctuation, k=tokens - template_tokens))
    if tokens <= 2000:
        return [{"role": "user", "content": text}]
    return [{"role": "system", "content": text[:1000]}, {"role": "user", "content": text[1000:]}]


def gpu_stats(daemon: Daemon) -> dict[str, Any]:
    def idle() -> dict[str, Any] | None:
        engine = daemon.status()["engine"]
        return dict(engine["gpu"]) if engine and engine["gpu"] and engine["running"] == 0 else None

    return wait_for(idle, "the engine's figures")


def answer(daemon: Daemon, messages: list[dict[str, str]], tokens: int) -> dict[str, Any]:
    """Streams an answer, and gives its timings with the GPU's counts during it."""
    before = gpu_stats(daemon)
    start = time.monotonic()
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": 1, "stream": True}
    reply = daemon.post("/v1/chat/completions", body)
    assert reply.status == 200, reply.text
    last = list(reply.events())[-1]
    seconds = time.monotonic() - start
    assert "timings" in last, last
    # The status shows the engine's figures at the daemon's next tick.
    time.sleep(0.45)
    after = gpu_stats(daemon)
    counts = {key: after[key] - before[key] for key in ("hits", "misses", "uploaded_bytes")}
    return {**after, **counts, **last["timings"], "seconds": seconds}


def time_prefill(daemon: Daemon, facts: Facts, name: str, tokens: int) -> float:
    """Returns the seconds for each token."""
    starting(name)
    found = answer(daemon, chat(tokens), 1)
    computed = found["prompt_n"]
    modelled = cost_model.prompt_seconds(computed, found["uploaded_bytes"], layers=facts["layers"])
    record(
        name,
        tokens=computed,
        tokens_per_second=round(computed / found["seconds"], 1),
        modelled_tokens_per_second=round(computed / modelled, 1),
        uploaded_mb_per_token=round(found["uploaded_bytes"] / computed / 1e6, 3),
    )
    return float(found["seconds"] / computed)


def time_decode(daemon: Daemon, facts: Facts, name: str, depth: int, tokens: int) -> None:
    """The model has no MTP layer, whose random drafts would all be wrong."""
    starting(name)
    found = answer(daemon, chat(depth), tokens)
    hit_rate = found["hits"] / (found["hits"] + found["misses"])
    used_bytes = facts["expert_bytes"] / facts["experts"] * facts["experts_used"]
    vram_bytes = cost_model.pass_bytes(facts["layers"]) + hit_rate * used_bytes
    kernels = cost_model.LAYER_KERNELS * facts["layers"]
    modelled = cost_model.decode_seconds(vram_bytes, (1 - hit_rate) * used_bytes, kernels, found["syncs_per_step"])
    record(
        name,
        tokens=found["predicted_n"],
        tokens_per_second=round(found["predicted_per_second"], 1),
        modelled_tokens_per_second=round(1 / modelled, 1),
        hit_rate=round(hit_rate, 3),
        uploaded_mb_per_token=round(found["uploaded_bytes"] / tokens / 1e6, 3),
        launches_per_pass=found["launches_per_step"],
        waits_per_pass=found["syncs_per_step"],
    )


def time_requests(daemon: Daemon, facts: Facts, setup: str, small: bool, deadline: float) -> None:
    short, middle, long, answered = (24, 40, 260, 8) if small else (300, 4096, 32768, 256)
    answer(daemon, chat(20), 4)
    time_prefill(daemon, facts, f"{setup}: prefill of {short}", short)
    token_seconds = time_prefill(daemon, facts, f"{setup}: prefill of {middle}", middle)
    time_decode(daemon, facts, f"{setup}: decode at {middle}", middle, answered)
    needed = 1.2 * long * token_seconds + DECODE_SECONDS
    if time.monotonic() + needed > deadline:
        return record(f"{setup}: prefill of {long}", skipped=f"it needs {needed:.0f} s; --deadline gives more time")
    time_prefill(daemon, facts, f"{setup}: prefill of {long}", long)
    time_decode(daemon, facts, f"{setup}: decode at {long}", long, answered)


def record_load(daemon: Daemon, api: str, setup: str, flags: list[str], seconds: float) -> None:
    device = daemon.status()["device"]
    assert device.startswith(api), f"stratad runs on {device}"
    gpu = gpu_stats(daemon)
    record(
        f"{setup}: load",
        seconds=round(seconds, 1),
        flags=flags,
        device=device,
        cached_share=round(gpu["cached_experts"] / gpu["total_experts"], 3),
        warnings=[line for line in daemon.log().splitlines() if "warn" in line.lower()],
    )


def serve_and_time(settings: Settings) -> None:
    with flash_next(settings, timed_layers(settings)) as model:
        time_setups(settings, model)


def time_setups(settings: Settings, model: Path) -> None:
    facts = json.loads(run("strata", "inspect", model, "--json"))
    record("model", **{key: facts[key] for key in ("layers", "experts", "dense_bytes", "expert_bytes")})
    starting("planning the cap")
    limit = subprocess.check_output(settings.lab("vram-limit", model, CACHED_SHARE), text=True).strip()
    # Without a choice of card these are the default flags, which take the CPU if the GPU fails.
    is_chosen = settings.vulkan or settings.card is not None
    flags = [threads_flag(), *(settings.gpu_flags if is_chosen else settings.bypass_flags)]
    # The first leaves a third of the time to the second.
    for setup, cap, share in ("capped", [f"--vram-limit={limit}"], 2 / 3), ("uncapped", [], 1):
        starting(f"{setup}: loading")
        start = time.monotonic()
        with serve(model, *flags, *cap) as daemon:
            record_load(daemon, settings.api, setup, [*flags, *cap], time.monotonic() - start)
            time_requests(daemon, facts, setup, settings.small, start + share * (settings.deadline - start))


def drafting_seconds(settings: Settings, model: Path) -> float:
    """A random layer's drafts are wrong, so each token takes three. Their check in four layers is included."""
    layer = generate(settings, "drafting", 4, "--mtp", "--experts=Q4_K")
    beside = model.with_name(f"mtp-{model.name}")
    starting("timing drafts")
    beside.symlink_to(layer)
    try:
        with serve(model, threads_flag(), "--speculate=mtp", "--mtp=3", *settings.gpu_flags) as daemon:
            return float(1 / answer(daemon, chat(20), 4 if settings.small else 200)["predicted_per_second"])
    finally:
        beside.unlink()


def profile(settings: Settings) -> None:
    """Four layers hold every kind of layer, and the head."""
    prompt, answered = (40, 2) if settings.small else (4096, 32)
    flags = ["--depths=0", f"--prompt={prompt}", f"--answer={answered}", threads_flag(), *settings.gpu_flags]
    with flash_next(settings, 4) as model:
        starting("strata bench --profile")
        report = json.loads(run("strata", "bench", model, "--profile", "--json", *flags))
        arithmetic = sum(kernel["seconds"] for kernel in report["results"][0]["prefill_kernels"].values())
        compare("milliseconds a prompt's token", 1e3 * arithmetic / prompt * LAYERS / 4, cost_model.TOKEN_MILLISECONDS)
        compare(
            "milliseconds for three drafts", 1e3 * drafting_seconds(settings, model), cost_model.DRAFTING_MILLISECONDS
        )
    for phase, tokens in ("prefill", prompt), ("decode", answered):
        kernels = report["results"][0][f"{phase}_kernels"]
        for name in sorted(kernels, key=lambda name: -kernels[name]["seconds"]):
            microseconds = round(1e6 * kernels[name]["seconds"] / tokens, 2)
            record(f"{phase}: {name}", launches=kernels[name]["launches"], microseconds_per_token=microseconds)
