"""The check at load covers every kernel that a model then runs, and catches a fault in any of them."""

import pytest
from harness import MODELS, Daemon
from harness.engine import FAMILIES, complete, random_tokens, run
from stand_in import CUDA, driver, kernels, split_at_load
from vision.asking import CHAT, scored, user
from vision.pictures import mosaic, saved

QWEN4 = MODELS / "qwen4_exp"


def used_and_checked(serve, trace, model, *flags):
    daemon = serve(model, *CUDA, "--expert-cache=8", *flags, env=driver(trace=trace))
    complete(daemon, random_tokens(280), 4)
    complete(daemon, random_tokens(40, seed=1), 2)
    if "--vision" in flags:
        scored(daemon, user(CHAT, saved(mosaic((100, 100))), "what?"))
    checked, used = split_at_load(trace)
    return kernels(used), kernels(checked)


def assert_each_is_caught(names, model, *flags):
    for name in sorted(names):
        with Daemon(model, *CUDA, *flags, env=driver(plant=f"part:{name}")) as daemon:
            assert daemon.exits() == 1, name
            assert "try --gpu-bypass" in daemon.log(), daemon.log()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_runs_no_kernel_that_was_not_checked(serve, tmp_path, family):
    used, checked = used_and_checked(serve, tmp_path / "trace", MODELS / family)
    assert len(used) > 8 and used <= checked


def test_a_fault_in_any_kernel_of_a_quantized_model_ends_the_load(serve, tmp_path):
    model = tmp_path / "m.gguf"
    run("strata-lab", "generate", "flash-next", model, "--small", "--layers=4")
    used, _ = used_and_checked(serve, tmp_path / "trace", model, "--kv=int8")
    assert {"select choose_blocks", "recurrent recur", "routing list_members", "IQ3_S matmul"} <= used
    assert_each_is_caught(used, model, "--kv=int8")


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        (("--vision",), {"rows layer_norm", "rows add_bias", "rows resize_heads"}),
        (("--gpu-bypass=tensor-cores",), {"KvF32 attend_plain"}),
    ],
)
def test_a_fault_in_the_kernels_that_only_a_flag_brings_ends_the_load(serve, tmp_path, flags, own):
    used, checked = used_and_checked(serve, tmp_path / "trace", QWEN4, *flags)
    assert own <= used <= checked
    assert_each_is_caught(own, QWEN4, *flags)
