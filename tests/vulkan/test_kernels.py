"""The shipped SPIR-V against the CPU."""

import os

import pytest
from harness.engine import run
from harness.lavapipe import disguised, validation

LANES = [8, pytest.param(4, marks=pytest.mark.full), pytest.param(16, marks=pytest.mark.full)]


def compared(env, *flags):
    return run("strata-lab", "kernels", "--vulkan", *flags, env=os.environ | env).count('"distance"')


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("lanes", LANES)
def test_every_kernel_matches_the_cpu(validated, lanes):
    assert compared(disguised(lanes) | validated) > 200


def test_so_do_the_products_of_a_card_without_cooperative_matrices(validated):
    """A few types, which differ in their scales. With 4 and 16 lanes, all types take this path."""
    only = [f"--only=format: {name}, rows: 130" for name in ("Q8_0", "Q4_K", "Q2_K", "IQ3_S")]
    assert compared(disguised(lacks="VK_KHR_cooperative_matrix") | validated, *only) == 4


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_so_do_the_cases_for_a_real_card():
    assert compared(disguised(vram_mib=8192), "--large", "--first=230") > 80


def test_the_validation_layers_would_report_a_fault(tmp_path):
    compared(disguised(leak=1) | validation(tmp_path / "log"), "--only=Convolution")
    assert "VUID-vkDestroyDevice-device" in (tmp_path / "log").read_text()
