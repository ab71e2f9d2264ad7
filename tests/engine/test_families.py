"""What only some families have: weights in FP8 and MXFP4, windows and latents."""

import json

import gguf
import numpy as np
import pytest
from harness import MODELS
from harness.engine import TOLERANCE, UNROUNDED, along, cases, error, random_tokens, run, typical_distance
from harness.files import rewrite, with_settings

EXACT = ("--device", "cpu", *UNROUNDED)


def inspect(model, *flags):
    return json.loads(run("strata", "inspect", model, "--json", *flags))


@pytest.mark.parametrize(
    "model", ["gpt_oss", "gpt_oss/model.gguf", "minimax_m2", "deepseek_v4", "deepseek_v4/model.gguf"]
)
def test_int8_activations_stay_within_their_bound(serve, model):
    prompt = random_tokens(200)
    rounded = along(serve(MODELS / model, "--device=cpu", "--kv=f32"), prompt, 41)
    exact = along(serve(MODELS / model, *EXACT), prompt, 41)
    assert 0 < typical_distance(rounded, exact) < 0.15


def test_fp8_takes_a_byte_for_each_weight_and_mxfp4_stays_as_it_is(tmp_path):
    assert {"Q8_0", "MXFP4"} <= inspect(MODELS / "deepseek_v4")["weight_types"].keys()
    run("strata", "convert", MODELS / "gpt_oss", tmp_path / "m.gguf", "--type=Q8_0")

    def experts(path):
        tensors = gguf.GGUFReader(path).tensors
        return {tensor.name: tensor.data.tobytes() for tensor in tensors if tensor.tensor_type.name == "MXFP4"}

    assert len(experts(tmp_path / "m.gguf")) == 9
    assert experts(tmp_path / "m.gguf") == experts(MODELS / "gpt_oss/model.gguf")


def test_experts_that_must_be_rearranged_are_mapped_only_once_converted(serve, launch):
    daemon = launch(MODELS / "gpt_oss", "--device=cpu", "--mmap-experts")
    assert daemon.exits() == 1 and "adding :Q8_0 or :Q4_0 to the model's name" in daemon.log()
    mapped = serve(f"{MODELS / 'gpt_oss'}:Q8_0", "--device=cpu", "--mmap-experts")
    in_ram = serve(f"{MODELS / 'gpt_oss'}:Q8_0", "--device=cpu")
    assert along(mapped, random_tokens(50), 5) == along(in_ram, random_tokens(50), 5)


@pytest.mark.parametrize(
    ("family", "token_bytes", "caches"),
    [
        # A page is never empty.
        ("mistral", 8, ["a window of 24 tokens in 2 layers"]),
        ("gpt_oss", 2 * 2 * 64, ["a window of 16 tokens in 2 layers", "keys and values of every token in 1 layer"]),
        ("gemma4", 2 * 2 * 512, ["a window of 24 tokens in 2 layers", "keys and values of every token in 1 layer"]),
        ("glm4_moe_lite", 2 * 2 * 576, ["latents of 576 values in 2 layers"]),
        ("nemotron_h", 2 * 2 * 32, ["keys and values of every token in 1 layer"]),
    ],
)
def test_a_cache_grows_only_as_its_design_intends(family, token_bytes, caches):
    short = inspect(MODELS / family, "--max-context=1024")
    long = inspect(MODELS / family, "--max-context=4096")
    assert (short["kv_bytes"], long["kv_bytes"]) == (1024 * token_bytes, 4096 * token_bytes)
    assert short["state_bytes"] == long["state_bytes"] and long["caches"] == caches


def test_gemma_3s_scores_take_their_own_scale(serve, tmp_path):
    reference = json.loads((MODELS / "gemma3_text/scalar.json").read_text())
    folder = with_settings("gemma3_text", tmp_path, **reference["settings"])
    for model in folder, f"{folder}:F32":
        assert error(serve(model, *EXACT), reference) < TOLERANCE
    assert error(serve(MODELS / "gemma3_text", *EXACT), reference) > 0.1


def test_gemma_3_under_a_text_config_is_the_same_model(serve, tmp_path):
    folder = with_settings("gemma3_text", tmp_path)
    text = json.loads((folder / "config.json").read_text())
    whole = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole | {"mm_tokens_per_image": 256}))
    stored = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(stored[:8], "little")
    header = stored[8 : 8 + size].replace(b'"model.', b'"language_model.model.')
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + stored[8 + size :])
    assert error(serve(folder, *EXACT), cases(folder)[1]) < TOLERANCE


def test_kimi_k2_is_deepseek_v3(serve, tmp_path):
    folder = with_settings("deepseek_v3", tmp_path, model_type="kimi_k2")
    assert error(serve(folder, *EXACT), cases(folder)[1]) < TOLERANCE


def test_a_gguf_without_its_gating_function_is_routed_by_sigmoids(serve, tmp_path):
    model = rewrite("glm4_moe_lite", tmp_path / "m.gguf", keys={"deepseek2.expert_gating_func": None})
    assert error(serve(model, *EXACT), cases(MODELS / "glm4_moe_lite")[1]) < TOLERANCE


def test_an_mtp_layer_that_strata_cannot_run_is_refused_only_when_asked_for(serve, launch, tmp_path):
    keys = {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    layer = {"blk.2.nextn.eh_proj.weight": np.ones((32, 64), "f4")}
    model = rewrite("glm4_moe_lite", tmp_path / "m.gguf", lambda tensors: tensors.update(layer), keys=keys)
    assert error(serve(model, *EXACT), cases(MODELS / "glm4_moe_lite")[1]) < TOLERANCE
    daemon = launch(model, "--speculate=mtp")
    assert daemon.exits() == 1 and "knows no MTP layer for deepseek2" in daemon.log()
