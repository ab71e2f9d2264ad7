"""What cards and their drivers may do: be software, lack a feature, share the RAM, or get lost."""

import json
import os
import subprocess
from collections import Counter

import pytest
from card.parity import REAL, SMALL
from harness import BIN, wait_for
from harness.engine import (
    TOLERANCE,
    UNROUNDED,
    along,
    cases,
    complete,
    error,
    parity,
    random_tokens,
    run,
    typical_distance,
)
from harness.lavapipe import disguised, software
from stand_in import MOE, after_requests, driver, events, gpu_stats

from .test_models import VULKAN, patiently


@pytest.fixture
def load(launch):
    return lambda *flags, env, model=MOE: patiently(launch(model, *UNROUNDED, *flags, env=env))


def doctor(env):
    return subprocess.run([BIN / "strata", "doctor"], env=os.environ | env, capture_output=True, text=True).stdout


def test_software_runs_only_when_it_is_named(load):
    device = load(env=software()).status()["device"]
    assert device.startswith("CPU") and "is only software, which takes --device vulkan:0" in device
    assert "vulkan:0: llvmpipe" in doctor(software())
    daemon = load("--device=vulkan:0", env=software())
    assert daemon.status()["device"].startswith("Vulkan (llvmpipe") and parity(daemon, MOE) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"kinds": "software,integrated,discrete"}, "Vulkan (Disguised discrete, 18 of 18 experts) and"),
        ({"kinds": "software,integrated"}, "Vulkan (Disguised integrated,"),
        ({"kinds": "integrated", "lacks": "VK_KHR_cooperative_matrix"}, "CPU"),
    ],
)
def test_auto_takes_the_best_kind_of_card(load, settings, start):
    assert load(env=disguised(**settings)).status()["device"].startswith(start)


@pytest.mark.parametrize(("settings", "start"), [({}, "CUDA"), ({"capability": 61}, "Vulkan")])
def test_auto_prefers_cuda_if_it_can_use_the_card(load, settings, start):
    env = disguised() | driver(**settings)
    env["LD_LIBRARY_PATH"] += ":" + disguised()["LD_LIBRARY_PATH"]
    daemon = load(env=env)
    assert daemon.status()["device"].startswith(start)
    assert ("CUDA is not used" in daemon.log()) == (start == "Vulkan")


def test_two_cards_share_the_layers(load):
    daemon = load("--expert-cache=9", env=disguised(kinds="discrete,discrete"))
    assert parity(daemon, MOE) < TOLERANCE
    assert [card["name"][-5:] for card in gpu_stats(daemon)["cards"]] == ["GPU 0", "GPU 1"]


@pytest.mark.parametrize("feature", ["shaderInt64", "VK_EXT_memory_budget"])
def test_a_missing_feature_is_named(launch, load, feature):
    env = disguised(lacks=feature)
    reason = f"Disguised discrete lacks {feature}; a newer driver may help"
    assert reason in doctor(env) and reason in load(env=env).status()["device"]
    daemon = launch(MOE, *VULKAN, env=env)
    assert daemon.exits() == 1 and f"--device vulkan: {reason}" in daemon.log()


def test_a_missing_driver_or_card_is_named(launch):
    env = software() | {"VK_DRIVER_FILES": os.devnull}
    assert "mesa-vulkan-drivers" in doctor(env)
    for daemon, reason in [
        (launch(MOE, *VULKAN, env=env), "no Vulkan driver has a GPU here"),
        (launch(MOE, "--device=vulkan:1", env=disguised()), "there is no GPU 1; Vulkan has 0 (Disguised discrete)"),
    ]:
        assert daemon.exits() == 1 and reason in daemon.log()


def test_a_lost_device_ends_the_engine_and_the_next_one_answers(load, tmp_path):
    lost = tmp_path / "lost"
    daemon = load(*VULKAN, "--expert-cache=6", env=disguised(lost_file=lost))
    lost.touch()
    reply = daemon.post("/v1/completions", {"prompt": [1], "max_tokens": 1})
    assert reply.status == 503 and "Vulkan lost the device" in reply.text
    wait_for(lambda: "Vulkan lost the device" in json.dumps(daemon.status()["last_error"]), "the reason in the status")
    lost.unlink()
    assert daemon.cli("load").returncode == 0
    assert error(daemon, cases(MOE)[0]) < TOLERANCE and len(daemon.starts()) > 1


def test_auto_falls_back_to_the_cpu_if_the_device_is_lost_at_the_load(load):
    daemon = load(env=disguised(lost_file=os.devnull))
    assert daemon.status()["device"].startswith("CPU")
    assert "the GPU is not used: Disguised discrete: Vulkan lost the device" in daemon.log()


@pytest.mark.parametrize(("vendor", "is_imported"), [("0x8086", True), ("0x1002", False)])
def test_experts_are_pinned_unless_the_card_is_amds(load, tmp_path, vendor, is_imported):
    daemon = load(*VULKAN, "--expert-cache=6", env=disguised(vendor=vendor, trace=tmp_path / "trace"))
    assert parity(daemon, MOE) < TOLERANCE and gpu_stats(daemon, after_requests)["uploads"] > 0
    assert bool(events(tmp_path / "trace", "register")) == is_imported and "refused to pin" not in daemon.log()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """It has 200 MB of experts."""
    model = tmp_path_factory.mktemp("wide") / "m.gguf"
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--float", "--expert-count=512")
    return model


def expert_bytes(model):
    return json.loads(run("strata", "inspect", model, "--json"))["expert_bytes"]


def resident_bytes(daemon):
    with open(f"/proc/{daemon.starts()[-1]}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmRSS"))


def test_unified_memory_holds_the_experts_once_and_a_token_is_one_wait(load, wide):
    flags = (*VULKAN, "--speculate=off", "--max-context=4096")
    twice = load(*flags, model=wide, env=disguised())
    once = load(*flags, model=wide, env=disguised(kinds="integrated"))
    assert resident_bytes(twice) - resident_bytes(once) > 0.8 * expert_bytes(wide)
    prompt = random_tokens(150)
    assert typical_distance(along(once, prompt, 5), along(twice, prompt, 5)) < TOLERANCE
    complete(once, [1], 8)
    gpu = gpu_stats(once, after_requests)
    assert (gpu["misses"], gpu["uploads"], gpu["syncs_per_step"]) == (0, 0, 1)


def test_no_allocation_passes_the_budget_or_the_drivers_limit(load, wide):
    daemon = load(*VULKAN, "--max-context=4096", model=wide, env=disguised(vram_mib=200, allocation_mib=48))
    prompt = random_tokens(1100)
    expected = along(load("--device=cpu", model=wide, env={}), prompt, 5)
    assert typical_distance(along(daemon, prompt, 5), expected) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    assert 0 < gpu["cached_experts"] < gpu["total_experts"] and len(daemon.starts()) == 1


def counted(daemon, trace, tokens):
    """What the driver is asked to do for a prompt and for its answer."""
    before = len(events(trace))
    complete(daemon, random_tokens(tokens), 12)
    gpu_stats(daemon)
    counts = Counter()
    for _, kind, *details in events(trace)[before:]:
        counts["waits"] += kind == "wait"
        counts["dispatches"] += int(details[0]) if kind == "dispatches" else kind == "kernel"
        counts["uploaded bytes"] += int(details[0]) if kind.endswith("upload") else 0
    return counts


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("sizes", "tokens"), [(SMALL, 300), pytest.param(REAL, 130, marks=pytest.mark.full)])
def test_counts_are_within_a_fifth_of_cudas(launch, tmp_path, sizes, tokens):
    model = tmp_path / "m.gguf"
    run("strata-lab", "generate", "flash-next", model, *sizes)
    counts = []
    for name, env in ("cuda", driver), ("vulkan", disguised):
        trace = tmp_path / name
        flags = (f"--device={name}", "--kv=int8", "--expert-cache=12", "--speculate=off", "--max-context=4096")
        daemon = patiently(launch(model, *flags, env=env(trace=trace, multiprocessors=32, vram_mib=4096)))
        counts.append(counted(daemon, trace, tokens))
    cuda, vulkan = counts
    print(f"CUDA: {cuda}\nVulkan: {vulkan}")
    assert all(cuda.values()) and vulkan == pytest.approx(cuda, rel=0.2)
