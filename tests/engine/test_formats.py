"""Each weight format decodes bit for bit as the `gguf` package does. The kernels are tested against these decoders."""

import subprocess

import gguf
import numpy as np
import pytest
from harness import BIN

FORMATS = """F16 BF16 Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 MXFP4 IQ4_NL IQ4_XS Q6_K Q5_K Q4_K Q3_K Q2_K
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S"""


def decode(name, blocks):
    done = subprocess.run([BIN / "strata-lab", "decode", name], input=blocks.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, "<f4").reshape(len(blocks), -1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS.split())
def test_random_blocks(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(1).integers(256, size=(3000, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
    expected = gguf.dequantize(blocks, kind).reshape(len(blocks), -1)
    finite = np.isfinite(expected).all(axis=1)
    found, expected = decode(name, blocks)[finite], expected[finite]
    assert finite.sum() > 2700 and (found.view("u4") == expected.view("u4")).all()


def test_q2_0_follows_its_definition():
    blocks = np.random.default_rng(1).integers(256, size=(100, 18), dtype="u1")
    blocks[:, :2] = np.linspace(-2, 2, 100, dtype="<f2").view("u1").reshape(-1, 2)
    codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3
    assert (decode("Q2_0", blocks) == (codes.reshape(-1, 64) - 1) * blocks[:, :2].copy().view("<f2")).all()
