"""The real host code and kernel sources, on the stand-in driver."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from build_driver import build
from harness import MODELS, wait_for
from harness.engine import (
    FAMILIES,
    TOLERANCE,
    along,
    cases,
    complete,
    error,
    parity,
    random_tokens,
    run,
    typical_distance,
)

MOE = MODELS / "qwen3_moe"
CUDA = ("--device", "cuda", "--kv", "f32", "--vram-reserve-mib", "0")


@pytest.fixture(scope="module")
def driver():
    return {"LD_LIBRARY_PATH": str(build())}


def gpu_stats(daemon, holds=lambda gpu: True):
    """They follow a request's last token."""

    def latest():
        stats = daemon.status()["engine"]
        return stats and stats["running"] == 0 and holds(stats["gpu"]) and stats["gpu"]

    return wait_for(latest, "the engine's figures")


def after_requests(gpu):
    """The load's own trial token makes fewer choices."""
    return gpu["hits"] + gpu["misses"] > 30 or not gpu["total_experts"]


def test_every_kernel_matches_the_cpu(driver):
    assert "cases match the CPU on Stand-in" in run("strata-lab", "kernels", env=os.environ | driver)


@pytest.mark.parametrize("family", FAMILIES)
def test_parity_with_a_cache_that_must_evict(serve, driver, family):
    daemon = serve(MODELS / family / "model.gguf", *CUDA, "--expert-cache", "6", env=driver)
    assert parity(daemon, MODELS / family) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    if gpu["total_experts"]:
        assert gpu["cached_experts"] < gpu["total_experts"]
        assert gpu["hits"] and gpu["misses"] and gpu["uploads"]
        assert "hit rate" in daemon.cli("status").stdout


@pytest.mark.parametrize(
    ("cache", "setting"),
    [("auto", ""), ("off", ""), ("12", "STANDIN_EAGER_COPIES"), ("12", "STANDIN_NO_PINNING")],
)
def test_parity_of_requests_at_the_same_time(serve, driver, cache, setting):
    daemon = serve(MOE, *CUDA, "--expert-cache", cache, env=driver | {setting or "UNUSED": "1"})
    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda case: error(daemon, case), cases(MOE))) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    assert (gpu["hits"] > 0, gpu["misses"] > 0) == (cache != "off", cache != "auto")
    assert ("refused to pin" in daemon.log()) == (setting == "STANDIN_NO_PINNING")


@pytest.mark.parametrize(("cache", "calls"), [("auto", (1, 1)), ("off", (4, 4))])
def test_a_token_is_one_graph_and_one_wait_and_one_more_for_each_layer_with_misses(serve, driver, cache, calls):
    daemon = serve(MOE, *CUDA, "--expert-cache", cache, "--speculate", "off", env=driver)
    complete(daemon, [1, 2, 3], 8)
    gpu = gpu_stats(daemon, after_requests)
    assert (gpu["syncs_per_step"], gpu["launches_per_step"]) == calls


@pytest.mark.parametrize(("family", "experts", "kv"), [("qwen36", "Q4_K", "f16"), ("flash-next", "IQ3_S", "int8")])
def test_a_quantized_model_agrees_with_the_cpu(serve, driver, tmp_path, family, experts, kv):
    run("strata-lab", "generate", family, tmp_path / "m.gguf", "--small", "--layers=4", "--experts", experts)
    flags = ("--kv", kv, "--vram-reserve-mib", "0", "--expert-cache", "12", "--max-context", "1024")
    gpu, cpu = (serve(tmp_path / "m.gguf", "--device", name, *flags, env=driver) for name in ("cuda", "cpu"))
    assert typical_distance(*(along(daemon, random_tokens(290), 9) for daemon in (gpu, cpu))) < 0.3


def test_a_long_prompt_borrows_from_the_cache_and_gives_it_back(serve, driver, tmp_path):
    model, prompt = tmp_path / "m.gguf", random_tokens(300)
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--expert-count=512")
    gpu = serve(model, *CUDA, "--max-context", "1024", "--vram-limit", "110M", env=driver)
    assert (gpu_stats(gpu)["cached_experts"], gpu_stats(gpu)["uploads"]) == (2048, 0)
    cpu = serve(model, "--device", "cpu", "--kv", "f32")
    assert typical_distance(along(gpu, prompt, 9), along(cpu, prompt, 9)) < 0.3
    gpu_stats(gpu, lambda stats: stats["cached_experts"] == 2048 and stats["uploads"] > 500)


def test_drafts_from_the_mtp_layer_leave_the_answer_right(serve, driver):
    daemon = serve(MODELS / "qwen4_exp", *CUDA, "--expert-cache", "14", "--mtp", "2", env=driver)
    assert error(daemon, cases(MODELS / "qwen4_exp")[1]) < TOLERANCE
    wait_for(lambda: daemon.status()["engine"]["drafted_tokens"], "the count of drafts")


def test_auto_takes_a_gpu_that_passes_its_check_and_says_so(serve, driver):
    daemon = serve(MOE, "--vram-reserve-mib", "0", env=driver)
    assert daemon.status()["device"].startswith("CUDA (Stand-in")
    assert "passed its check" in daemon.status()["device"]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"STANDIN_SKIP_KERNEL": "matvec"}, "differs from the CPU's"),
        ({"STANDIN_CAPABILITY": "61"}, "needs Turing"),
        ({"STANDIN_VRAM_MIB": "730"}, "of dense weights"),
    ],
)
def test_auto_falls_back_to_the_cpu_and_says_why(serve, driver, setting, reason):
    daemon = serve(MOE, "--kv", "f32", env=driver | setting)
    assert daemon.status()["device"].startswith("CPU") and reason in daemon.status()["device"]
    assert error(daemon, cases(MOE)[0]) < TOLERANCE


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--device", "cuda:1"), "there is no GPU 1"),
        ((*CUDA, "--vram-limit", "10M"), "but 10.00 MiB is available"),
    ],
)
def test_an_unusable_gpu_that_was_asked_for_ends_the_start(launch, driver, flags, reason):
    daemon = launch(MOE, *flags, env=driver)
    assert daemon.exits() == 1
    assert reason in daemon.log()


def test_a_cuda_error_ends_the_engine_and_the_next_one_answers(serve, driver, tmp_path):
    daemon = serve(MOE, *CUDA, env=driver | {"STANDIN_FAULT_FILE": tmp_path / "fault"})
    (tmp_path / "fault").touch()
    reply = daemon.post("/v1/completions", {"prompt": [1], "max_tokens": 1})
    assert reply.status == 503 and "an illegal memory access" in reply.text
    (tmp_path / "fault").unlink()
    assert daemon.cli("load").returncode == 0
    assert error(daemon, cases(MOE)[0]) < TOLERANCE
    assert len(daemon.starts()) > 1
