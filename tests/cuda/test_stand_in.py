"""The real host code and kernel sources, on the stand-in driver."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from card.parity import QUANTS
from harness import MODELS, wait_for
from harness.engine import (
    FAMILIES,
    TOLERANCE,
    along,
    cases,
    chosen,
    complete,
    distance,
    error,
    parity,
    ram_limit,
    random_tokens,
    run,
    tops,
    typical_distance,
)
from stand_in import CUDA, MOE, after_requests, driver, gpu_stats


@pytest.mark.parametrize("flags", [(), ("--gpu-bypass", "tensor-cores")])
def test_every_kernel_matches_the_cpu(flags):
    assert run("strata-lab", "kernels", *flags, env=os.environ | driver()).count('"distance"') > 100


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_cases_for_a_real_card_match_the_cpu():
    assert run("strata-lab", "kernels", "--large", env=os.environ | driver(vram_mib=8192)).count('"distance"') > 190


def test_the_largest_weights_of_the_cases_for_a_real_card_fit_their_memory():
    only = "--only=format: F32, rows: 2560, cols: 2560"
    assert run("strata-lab", "kernels", "--large", only, env=os.environ | driver()).count('"distance"') == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_parity_with_a_cache_that_must_evict(serve, family):
    daemon = serve(MODELS / family / "model.gguf", *CUDA, "--activations=f32", "--expert-cache", "6", env=driver())
    assert parity(daemon, MODELS / family) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    if gpu["total_experts"]:
        assert gpu["cached_experts"] < gpu["total_experts"]
        assert gpu["hits"] and gpu["misses"] and gpu["uploads"]
        assert "hit rate" in daemon.cli("status").stdout


@pytest.mark.parametrize(
    ("cache", "flags"),
    [("auto", ()), ("off", ()), ("12", ()), ("12", ("--gpu-bypass=pinning",)), ("12", ("--mmap-experts",))],
)
def test_parity_of_requests_at_the_same_time(serve, cache, flags):
    daemon = serve(MOE, *CUDA, "--expert-cache", cache, *flags, env=driver())
    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda case: error(daemon, case), cases(MOE))) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    assert (gpu["hits"] > 0, gpu["misses"] > 0) == (cache != "off", cache != "auto")
    assert "refused to pin" not in daemon.log()


@pytest.mark.parametrize(("cache", "calls"), [("auto", (1, 1)), ("off", (4, 4))])
def test_a_token_is_one_graph_and_one_wait_and_one_more_for_each_layer_with_misses(serve, cache, calls):
    daemon = serve(MOE, *CUDA, "--expert-cache", cache, "--speculate", "off", env=driver())
    complete(daemon, [1, 2, 3], 8)
    gpu = gpu_stats(daemon, after_requests)
    assert (gpu["syncs_per_step"], gpu["launches_per_step"]) == calls


def test_a_long_prompt_borrows_from_the_cache_and_gives_it_back_at_once(serve, tmp_path):
    model, prompt = tmp_path / "m.gguf", random_tokens(300)
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--expert-count=512")
    limit = run("strata-lab", "vram-limit", model, 1, env=os.environ | driver()).strip()
    gpu = serve(model, "--device=cuda", "--vram-limit", limit, "--speculate=off", env=driver())
    assert (gpu_stats(gpu)["cached_experts"], gpu_stats(gpu)["uploads"]) == (2048, 0)
    complete(gpu, prompt[:-9])
    lent = 2048 - gpu_stats(gpu, lambda stats: stats["cached_experts"] < 1500)["cached_experts"]
    complete(gpu, prompt[:-9], 2)
    assert gpu_stats(gpu, lambda stats: stats["cached_experts"] == 2048)["uploads"] >= lent
    cpu = serve(model, "--device=cpu")
    assert typical_distance(along(gpu, prompt, 9), along(cpu, prompt, 9)) < QUANTS["qwen36"].noise_limit


@pytest.mark.parametrize(("tokens", "uploaded"), [(100, (0, 0)), (300, (0.5, 0.99)), (1100, (1, 1))])
def test_the_longer_a_prompt_the_more_of_its_experts_are_uploaded(serve, tmp_path, tokens, uploaded):
    model, prompt = tmp_path / "m.gguf", random_tokens(tokens)
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--float", "--expert-count=100")
    gpu = serve(model, *CUDA, "--expert-cache=off", "--speculate=off", env=driver())
    assert (
        typical_distance(along(gpu, prompt, 3), along(serve(model, "--device=cpu", "--kv=f32"), prompt, 3)) < TOLERANCE
    )
    share = (
        gpu_stats(gpu, after_requests)["uploaded_bytes"]
        / json.loads(run("strata", "inspect", model, "--json"))["expert_bytes"]
    )
    assert uploaded[0] <= share <= uploaded[1]


def test_the_cache_starts_with_the_experts_that_the_last_run_used(serve, tmp_path):
    model = tmp_path / "m.gguf"
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--expert-count=200")
    daemon = serve(model, *CUDA, "--expert-cache=16", "--cache-dir", tmp_path / "cache", env=driver())

    def hits():
        """Of a token that always chooses the same three in each layer."""
        loaded = gpu_stats(daemon)
        complete(daemon, [7])
        return gpu_stats(daemon, lambda gpu: gpu["hits"] + gpu["misses"] == 24)["hits"] - loaded["hits"]

    assert hits() < 4
    [scores] = wait_for(lambda: [file for file in tmp_path.glob("cache/experts-*.json") if file.read_text()], "scores")
    assert json.loads(scores.read_text())["version"] == 1 and scores.stat().st_mode & 0o777 == 0o600
    kept = scores.read_text()
    for text, is_warm in (kept, True), (kept[:-9], False), ('{"version": 1, "uses": [[1]]}', False):
        daemon.admin("unload")
        scores.write_text(text)
        daemon.admin("load")
        assert (hits() >= 9) == is_warm


def drafts(daemon):
    """The tokens that were guessed, and those of them that were right."""

    def counts():
        engine = daemon.status()["engine"]
        return engine and not engine["running"] and engine["drafted_tokens"] and engine

    engine = wait_for(counts, "the count of drafts")
    return engine["drafted_tokens"], engine["accepted_tokens"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp"])
def test_the_mtp_layer_drafts_as_on_the_cpu_and_the_answer_stays_right(serve, family):
    flags = ["--speculate=mtp", "--mtp=3", "--kv=f32"]
    gpu = serve(MODELS / family, *CUDA, "--expert-cache=14", *flags, env=driver())
    outcomes = []
    for daemon in gpu, serve(MODELS / family, "--device=cpu", *flags):
        # Between two tokens, many guesses are right.
        answer = chosen(complete(daemon, random_tokens(10), 30, logit_bias={"40": 100, "41": 100}))
        outcomes.append((answer, *drafts(daemon)))
    assert outcomes[0] == outcomes[1] and 0 < outcomes[0][2] < outcomes[0][1]
    assert error(gpu, cases(MODELS / family)[1]) < TOLERANCE


def test_bench_counts_uploads_and_times_kernels():
    sizes = ("--depths=0", "--prompt=1030", "--answer=2", "--expert-cache=off")
    report = json.loads(run("strata", "bench", MOE, "--profile", "--json", *sizes, env=os.environ | driver()))
    (result,) = report["results"]
    assert result["prefill_uploaded_bytes"] == json.loads(run("strata", "inspect", MOE, "--json"))["expert_bytes"]
    assert result["decode_kernels"]["routing route"]["launches"] == 2 * 3
    assert all(time["seconds"] > 0 for time in result["prefill_kernels"].values())


def test_drafts_of_requests_at_the_same_time_leave_each_its_own_state(serve):
    modes = ("--speculate=off", "--mtp=3")
    plain, speculating = (serve(MODELS / "qwen3_5_moe", *CUDA, mode, env=driver()) for mode in modes)

    def ask(daemon, number):
        return complete(daemon, random_tokens(10 + 5 * number, number), 24, logit_bias={"10": 30, "11": 27, "12": 27})

    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda number: ask(speculating, number), range(3)))
    for number, answer in enumerate(found):
        assert answer["timings"]["draft_n"] > 20
        assert max(map(distance, tops(answer), tops(ask(plain, number)))) < TOLERANCE


def test_ram_holds_no_expert_that_vram_has_and_the_rest_come_from_disk(serve, tmp_path):
    model, prompt = tmp_path / "m.gguf", random_tokens(140)
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=8", "--expert-count=256")
    flags = (model, *CUDA, "--expert-cache=512", "--speculate=off", "--max-context=512")
    short = serve(*flags, ram_limit(model, 0.4), env=driver())
    assert gpu_stats(short)["cached_experts"] == 512
    tiers = short.status()["engine"]["experts"]
    assert tiers["in_ram"] > 400 and tiers["on_disk"] > 400 and tiers["in_ram"] + tiers["on_disk"] == 2048 - 512
    found, expected = (along(daemon, prompt, 9) for daemon in (short, serve(*flags, env=driver())))
    assert typical_distance(found, expected) < QUANTS["qwen36"].noise_limit
    assert all(place in short.cli("status").stdout for place in ("in VRAM, hit", "in RAM, hit", "on disk, hit"))
