"""The comparisons that tests/gpu makes of generated models pass, and fail if any one tensor is lost."""

from functools import partial

import gguf
import pytest
from card import parity
from card.stage import Settings
from harness.engine import TOLERANCE, typical_distance
from stand_in import driver


@pytest.fixture
def settings(tmp_path, monkeypatch):
    for name, value in driver().items():
        monkeypatch.setenv(name, value)
    return Settings(str(tmp_path), small=True)


def without_each_tensor(model):
    """Yields each tensor's name while it is all zeros in the file."""
    for tensor in gguf.GGUFReader(model, "r+").tensors:
        kept = tensor.data.copy()
        tensor.data[...] = 0
        yield tensor.name
        tensor.data[...] = kept


@pytest.mark.parametrize("check", [parity.float_weights, parity.quantized_short, parity.quantized_long])
def test_flash_next_agrees_with_the_cpu(settings, check):
    """The rehearsal does the same with the other family."""
    outcome = check("flash-next", settings)
    assert outcome.passed, outcome


@pytest.mark.full
@pytest.mark.parametrize("family", parity.QUANTS)
def test_losing_any_tensor_fails_the_comparison_in_floats(settings, family):
    model = parity.float_model(settings, family)
    ask = partial(parity.long_prompt, settings)
    whole = parity.on_cpu(model, "f32", ask)
    moved = {name: typical_distance(whole, parity.on_cpu(model, "f32", ask)) for name in without_each_tensor(model)}
    assert len(moved) > 70 and min(moved.values()) > TOLERANCE, sorted(moved.items(), key=lambda item: item[1])[:5]


@pytest.mark.full
@pytest.mark.parametrize("family", parity.QUANTS)
def test_losing_any_tensor_that_short_prompts_use_fails_the_quantized_comparison(settings, family):
    model = parity.quantized_model(settings, family, small=True)
    on_gpu = parity.on_gpu(settings, model, "f32", parity.short_prompts)
    moved = {
        name: parity.closest(on_gpu, parity.on_cpu(model, "f32", parity.short_prompts))
        for name in without_each_tensor(model)
        if "indexer" not in name
    }
    assert len(moved) > 70 and min(moved.values()) > parity.SHORT_LIMIT, sorted(
        moved.items(), key=lambda item: item[1]
    )[:5]
