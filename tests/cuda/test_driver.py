"""What NVIDIA's driver and cards may do: refuse, fail, block, count in their own order, or lack a feature."""

import json
import os
from pathlib import Path

import pytest
from harness import MODELS, alive
from harness.engine import TOLERANCE, along, cases, complete, error, parity, random_tokens, run, typical_distance
from stand_in import CUDA, MOE, after_requests, driver, events, gpu_stats, kernels, split_at_load


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


def test_auto_takes_a_gpu_that_passes_its_check_and_says_so(serve):
    daemon = serve(MOE, env=driver())
    assert daemon.status()["device"].startswith("CUDA (Stand-in")
    assert "passed its check" in daemon.status()["device"] and len(daemon.starts()) == 1


@pytest.mark.parametrize(
    ("settings", "reason", "starts"),
    [
        ({"plant": "part:matvec"}, "differs from the CPU's", 2),
        ({"vram_mib": 730}, "of dense weights", 2),
        ({"pin_kib": 16}, "refused to pin 1 MiB of RAM", 2),
        ({"capability": 61}, "needs Turing", 1),
        ({"cards": 0}, "no CUDA-capable device", 1),
    ],
)
def test_auto_falls_back_to_the_cpu_and_warns(serve, settings, reason, starts):
    daemon = serve(MOE, "--kv", "f32", env=driver(**settings))
    assert daemon.status()["device"].startswith("CPU") and reason in daemon.status()["device"]
    assert "the GPU is not used" in daemon.log() and len(daemon.starts()) == starts
    assert error(daemon, cases(MOE)[0]) < TOLERANCE


def test_the_cpu_takes_over_in_a_process_that_has_pinned_nothing_and_the_next_load_tries_the_gpu(serve, trace):
    fault = trace.with_name("fault")
    fault.touch()
    daemon = serve(MOE, env=driver(fault_file=fault, trace=trace))
    first, second = daemon.starts()
    assert not alive(first) and {int(event[0]) for event in events(trace)} == {first}
    assert "libcuda" not in Path(f"/proc/{second}/maps").read_text()
    assert daemon.status()["last_error"] is None and not any("failed" in note for note in daemon.notes)
    fault.unlink()
    daemon.admin("reload")
    assert daemon.status()["device"].startswith("CUDA")


def test_all_that_was_pinned_is_given_back(trace):
    run("strata", "bench", MOE, "--depths=0", "--prompt=2", "--answer=1", env=os.environ | driver(trace=trace))
    assert events(trace, "register") and [event[2] for event in events(trace, "release")] == ["0"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--device", "cuda:1"), "there is no GPU 1; the driver has 0 (Stand-in)"),
        ((*CUDA, "--vram-limit", "10M"), "but 10.00 MiB is available"),
    ],
)
def test_an_unusable_gpu_that_was_asked_for_ends_the_start(launch, flags, reason):
    daemon = launch(MOE, *flags, env=driver())
    assert daemon.exits() == 1
    assert reason in daemon.log()


@pytest.mark.parametrize(
    ("code", "words"), [(700, "an illegal memory access"), (4321, "CUDA error 4321 in cuEventQuery: unknown")]
)
def test_a_cuda_error_ends_the_engine_and_the_next_one_answers(serve, tmp_path, code, words):
    fault = tmp_path / "fault"
    daemon = serve(MOE, *CUDA, "--expert-cache=off", env=driver(fault_file=fault, fault_code=code))
    fault.touch()
    reply = daemon.post("/v1/completions", {"prompt": [1], "max_tokens": 1})
    assert reply.status == 503 and words in reply.text
    fault.unlink()
    assert daemon.cli("load").returncode == 0
    assert error(daemon, cases(MOE)[0]) < TOLERANCE
    assert len(daemon.starts()) > 1


@pytest.mark.parametrize(
    ("flags", "name", "ordinal"),
    [
        ("--device cuda:0", "Slow stand-in as GPU 0", "1"),
        ("--gpu 0", "Slow stand-in as GPU 0", "1"),
        ("--device cuda:1", "Stand-in as GPU 1", "0"),
        ("--device cuda", "Stand-in as GPU 1", "0"),
    ],
)
def test_cards_have_nvidia_smis_numbers_and_the_fastest_is_the_default(serve, trace, flags, name, ordinal):
    daemon = serve(MOE, *flags.split(), env=driver(cards=2, trace=trace))
    assert daemon.status()["device"].startswith(f"CUDA ({name},")
    assert [event[2] for event in events(trace, "context")] == [ordinal]


def test_the_experts_get_what_a_pinning_quota_leaves_and_nothing_is_pinned_later(serve, tmp_path):
    model = tmp_path / "m.gguf"
    prompt = random_tokens(270)
    run("strata-lab", "generate", "qwen36", model, "--small", "--layers=4", "--float", "--expert-count=16")
    flags = (*CUDA, "--expert-cache=12")
    serve(model, *flags, env=driver(trace=tmp_path / "free"))
    _, loaded = split_at_load(tmp_path / "free")
    buffers = sum(int(event[2]) for event in loaded if event[1] == "pin")
    layers = [int(event[2]) for event in loaded if event[1] == "register"]
    expected = along(serve(model, "--device=cpu", "--kv=f32"), prompt, 5)

    # Room for two layers to the last KiB, and too little for even the driver's headroom.
    for quota, pinned_layers in (buffers + sum(layers[:2]) + 1023, 2), (buffers - (8 << 20), 0):
        trace = tmp_path / str(quota)
        daemon = serve(model, *flags, env=driver(pin_kib=quota >> 10, trace=trace))
        loading = len(events(trace))
        assert typical_distance(along(daemon, prompt, 5), expected) < TOLERANCE
        assert sum(event[1] == "register" for event in split_at_load(trace)[1]) == pinned_layers
        assert not {"pin", "register"} & {event[1] for event in events(trace)[loading:]}
        assert "refused to pin" in daemon.log() and len(daemon.starts()) == 1


@pytest.mark.parametrize("flag", ["--gpu-bypass=pinning", "--mmap-experts"])
def test_unpinned_experts_go_through_pinned_memory_and_no_token_waits_for_them(serve, trace, flag):
    hold = trace.with_name("hold")
    daemon = serve(MOE, *CUDA, "--expert-cache=3", flag, env=driver(hold_file=hold, trace=trace))
    loading = len(events(trace))
    hold.touch()
    assert error(daemon, min(cases(MOE), key=lambda case: len(case["prompt"]))) < TOLERANCE
    assert gpu_stats(daemon, after_requests)["uploads"] > 0
    hold.unlink()
    assert parity(daemon, MOE) < TOLERANCE
    kinds = {event[1] for event in events(trace)[loading:]}
    assert "upload" in kinds and "pageable-upload" not in kinds


def test_graphs_stay_within_the_vram_limit_and_idle_ones_make_room(serve, trace):
    limit = 90 << 20
    daemon = serve(MOE, *CUDA, "--speculate=off", "--cache-ram=0", f"--vram-limit={limit}B", env=driver(trace=trace))
    # Each length of a prompt is a pass of its own size, and a graph when it comes again.
    for length in range(2, 22):
        for _ in range(2):
            complete(daemon, random_tokens(length))
    _, loaded = split_at_load(trace)
    assert 3 <= sum(event[1] == "graph" for event in loaded) < 20 and all(event[1] != "graph-end" for event in loaded)
    complete(daemon, [1], 140)
    assert gpu_stats(daemon, lambda gpu: gpu["launches_per_step"] == 1)
    _, loaded = split_at_load(trace)
    assert max(int(event[2]) for event in loaded if event[1] == "graph") <= limit


@pytest.mark.parametrize(("flags", "settings"), [((), {"no_graphs": 1}), (("--gpu-bypass=graphs",), {})])
def test_without_graphs_kernels_are_launched_plainly(serve, trace, flags, settings):
    daemon = serve(MOE, *CUDA, *flags, env=driver(trace=trace, **settings))
    assert parity(daemon, MOE) < TOLERANCE
    assert gpu_stats(daemon, after_requests)["launches_per_step"] > 30
    _, loaded = split_at_load(trace)
    assert [event[1] for event in loaded if "graph" in event[1]] == ["graph-refused"] * len(settings)


@pytest.mark.parametrize(
    ("flags", "name"), [((), "NVIDIA GeForce GTX 1660 SUPER"), (("--gpu-bypass=tensor-cores",), "Quadro RTX 4000")]
)
def test_without_tensor_cores_no_kernel_uses_them(serve, trace, flags, name):
    folder = MODELS / "qwen4_exp"
    daemon = serve(folder / "model.gguf", *CUDA, "--expert-cache=8", *flags, env=driver(name=name, trace=trace))
    assert error(daemon, max(cases(folder), key=lambda case: len(case["prompt"]))) < TOLERANCE
    products = {kernel.split()[1] for kernel in kernels(events(trace)) if "mat" in kernel or "attend" in kernel}
    assert products == {"matvec", "attend_plain", "match_streams"}


def test_two_blocks_of_a_product_fit_in_turings_shared_memory(trace):
    only = [f"--only=format: {name}, rows: 130" for name in ("F16", "Q4_K", "IQ3_S", "IQ2_S")]
    lines = run("strata-lab", "kernels", *only, env=os.environ | driver(trace=trace)).splitlines()
    assert sum("distance" in json.loads(line) for line in lines) == 4
    shared = [int(event[4]) for event in events(trace, "launch") if event[3] == "matmul"]
    assert len(shared) == 4 and all(24 << 10 < size <= 32 << 10 for size in shared)


@pytest.mark.parametrize(("capability", "target"), [(75, "75"), (86, "80"), (120, "80")])
def test_a_card_gets_the_deepest_int8_products_that_it_has(trace, capability, target):
    env = os.environ | driver(trace=trace, capability=capability)
    run("strata-lab", "kernels", "--only=format: Q4_K, rows: 130", env=env)
    assert ["Q4_K", target] in [event[2:] for event in events(trace, "module")]
