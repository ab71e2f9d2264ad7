"""Whole models on a card with its own memory."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from cache.agent import ask, next_turn, opening, stop
from card.parity import QUANTS
from harness import MODELS, Daemon
from harness.engine import (
    FAMILIES,
    TOLERANCE,
    UNROUNDED,
    along,
    cases,
    chosen,
    complete,
    error,
    parity,
    random_tokens,
    run,
    tops,
    typical_distance,
)
from harness.lavapipe import disguised
from stand_in import MOE, after_requests, gpu_stats
from vision.asking import CHAT, scored, user
from vision.pictures import mosaic, saved

from .test_kernels import LANES

VULKAN = ("--device=vulkan", "--vram-reserve-mib=0")


def patiently(daemon):
    """Lavapipe takes seconds to compile a kernel."""
    daemon.reply_seconds = 1800
    return daemon.ready(600)


@pytest.fixture
def on_card(launch, validated):
    def start(model, *flags, **settings):
        return patiently(launch(model, *VULKAN, *flags, env=disguised(**settings) | validated))

    return start


@pytest.mark.parametrize("lanes", LANES)
@pytest.mark.parametrize("family", FAMILIES)
def test_parity_with_a_cache_that_must_evict(on_card, family, lanes):
    daemon = on_card(MODELS / family / "model.gguf", *UNROUNDED, "--expert-cache=6", lanes=lanes)
    assert parity(daemon, MODELS / family) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    if gpu["total_experts"]:
        assert gpu["cached_experts"] < gpu["total_experts"]
        assert gpu["hits"] and gpu["misses"] and gpu["uploads"]


@pytest.mark.parametrize("flags", [("--expert-cache=off",), ("--expert-cache=12", "--gpu-bypass=pinning,graphs")])
def test_parity_of_requests_at_the_same_time(on_card, flags):
    daemon = on_card(MOE, *UNROUNDED, *flags)
    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda case: error(daemon, case), cases(MOE))) < TOLERANCE


def test_a_quantized_model_streams_its_experts_and_agrees_with_the_cpu(serve, on_card, tmp_path):
    model = tmp_path / "m.gguf"
    run("strata-lab", "generate", "flash-next", model, "--small", "--layers=4")
    daemon = on_card(model, "--kv=int8", "--expert-cache=12")
    found = along(daemon, random_tokens(1100), 9)
    expected = along(serve(model, "--device=cpu", "--kv=int8"), random_tokens(1100), 9)
    assert typical_distance(found, expected) < QUANTS["flash-next"].noise_limit
    expert_bytes = json.loads(run("strata", "inspect", model, "--json"))["expert_bytes"]
    assert gpu_stats(daemon, after_requests)["uploaded_bytes"] > expert_bytes / 2


def test_drafts_leave_the_answer_as_on_the_cpu(serve, on_card):
    flags = (MODELS / "qwen4_exp", *UNROUNDED, "--speculate=mtp", "--mtp=3")
    bias = {"40": 100, "41": 100}
    found = complete(on_card(*flags, "--expert-cache=14"), random_tokens(10), 30, logit_bias=bias)
    expected = complete(serve(*flags, "--device=cpu"), random_tokens(10), 30, logit_bias=bias)
    assert chosen(found) == chosen(expected)
    assert 0 < found["timings"]["draft_n_accepted"] < found["timings"]["draft_n"]


def test_a_conversation_comes_back_from_disk(serve, on_card, tmp_path):
    flags = (MODELS / "qwen4_exp", *UNROUNDED, "--speculate=off")
    messages = opening(50)
    daemon = on_card(*flags, "--cache-dir", tmp_path / "cache", "--cache-ram=0")
    ask(daemon, messages, max_tokens=1)
    stop(daemon)
    found = ask(patiently(daemon.start()), next_turn(messages, 5), max_tokens=2)
    expected = ask(serve(*flags, "--device=cpu"), next_turn(messages, 5), max_tokens=2)
    assert found.cached >= 64 and dict(found.scores) == pytest.approx(dict(expected.scores), abs=TOLERANCE)


def test_an_image_is_seen_as_on_the_cpu(serve, on_card):
    flags = (MODELS / "qwen4_exp", *UNROUNDED, "--vision")
    question = user(CHAT, saved(mosaic((100, 100))), "what?")
    found = scored(on_card(*flags), question)[1]
    assert found == pytest.approx(scored(serve(*flags, "--device=cpu"), question)[1], abs=TOLERANCE)


def test_bench_times_each_kernel(validated):
    flags = ("--device=vulkan", "--kv=f32", "--depths=0", "--prompt=8", "--answer=2", "--profile", "--json")
    # The layers add a line of their own.
    report, _ = json.JSONDecoder().raw_decode(
        run("strata", "bench", MOE, *flags, env=os.environ | disguised() | validated)
    )
    (result,) = report["results"]
    assert result["decode_kernels"]["routing route"]["launches"] == 2 * 3
    assert all(time["seconds"] > 0 for time in result["prefill_kernels"].values())


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_granite_gives_the_cpus_greedy_answer_or_one_as_likely(on_card):
    flags = ("ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0", "--max-context=4096", "--speculate=off")
    with Daemon(*flags, "--device=cpu") as cpu:
        text = "Lighthouses guide ships at night. Each has its own pattern of flashes, so that a sailor can tell where "
        prompt = (
            cpu.ready(600).post("/tokenize", {"content": text + "the ship is. The oldest of them"}).json()["tokens"]
        )
        answer = chosen(complete(on_card(*flags, "--expert-cache=400"), prompt, 16))
        for step, token in enumerate(answer):
            (top,) = tops(complete(cpu, prompt + answer[:step]))
            assert top[str(token)] > max(top.values()) - 0.1, step
