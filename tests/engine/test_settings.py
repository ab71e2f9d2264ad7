"""Each setting of a published file is applied, or known to be harmless, or refused by name."""

import json
import math
import shutil

import gguf
import numpy as np
import pytest
from harness import MODELS
from harness.engine import TOLERANCE, UNROUNDED, cases, error, run
from harness.files import rewrite, with_settings

EXACT = ("--device", "cpu", *UNROUNDED)
YARN = json.loads((MODELS / "qwen3/yarn.json").read_text())
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
PUBLISHED_NOISE = {
    "_name_or_path": "/x",
    "attention_dropout": 0.1,
    "initializer_range": 0.02,
    "mlp_bias": False,
    "pretraining_tp": 1,
    "router_aux_loss_coef": 0.001,
    "transformers.js_config": {"dtype": "q4"},
    "transformers_version": "5.0.0",
    "unsloth_fixed": True,
    "use_cache": True,
}


def is_same(daemon, family):
    return error(daemon, cases(MODELS / family)[1]) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", PUBLISHED_NOISE | {"hidden_act": "swish"}),
        ("llama", MISTRAL | {"sliding_window": None}),
        ("llama", MISTRAL | {"sliding_window": 4096}),
        ("qwen3", {"sliding_window": 8, "use_sliding_window": False, "layer_types": ["full_attention"] * 2}),
        ("qwen3_5_moe", {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}),
    ],
)
def test_settings_without_effect_are_accepted(serve, tmp_path, family, settings):
    assert is_same(serve(with_settings(family, tmp_path, **settings), *EXACT), family)


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {"sliding_window": 24}, "sliding_window"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("nemotron_h", {"hybrid_override_pattern": "MEM*-"}, "hybrid_override_pattern"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "mscale_all_dim": 1.0}}, "mscale_all_dim"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3_5_moe", {"layer_types": ["sliding_attention"] * 6}, "layer_types"),
        ("qwen3_5_moe", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_moe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
    ],
)
def test_a_config_with_another_setting_is_refused(launch, tmp_path, family, settings, name):
    daemon = launch(with_settings(family, tmp_path, **settings))
    assert daemon.exits() == 1 and f"the model's setting {name} is" in daemon.log()


@pytest.mark.parametrize(
    ("key", "harmless", "harmful"),
    [
        ("qwen3moe.attention.sliding_window", 4096, 24),
        ("qwen3moe.attention.causal", True, False),
        ("qwen3moe.expert_gating_func", 1, 2),
        ("qwen3moe.expert_weights_scale", 1.0, 2.5),
        ("qwen3moe.final_logit_softcapping", 0.0, 30.0),
    ],
)
def test_a_ggufs_key_is_refused_unless_it_is_neutral(serve, launch, tmp_path, key, harmless, harmful):
    assert is_same(serve(rewrite("qwen3_moe", tmp_path / "m.gguf", keys={key: harmless}), *EXACT), "qwen3_moe")
    (tmp_path / "other").mkdir()
    daemon = launch(rewrite("qwen3_moe", tmp_path / "other/m.gguf", keys={key: harmful}))
    assert daemon.exits() == 1 and f"the model's setting {key} is" in daemon.log()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_fused_queries_keys_and_values(serve, tmp_path, family):
    def fuse(tensors):
        for block in [name.removesuffix("q.weight") for name in tensors if name.endswith(".attn_q.weight")]:
            tensors[f"{block}qkv.weight"] = np.concatenate([tensors.pop(f"{block}{part}.weight") for part in "qkv"])

    assert is_same(serve(rewrite(family, tmp_path / "m.gguf", fuse), *EXACT), family)


def test_attn_factor_multiplies_queries_and_keys(serve, tmp_path):
    def quarter(tensors):
        tensors |= {name: data / 4 for name, data in tensors.items() if name.endswith("attn_q.weight")}

    file = rewrite("llama", tmp_path / "m.gguf", quarter, keys={"llama.rope.scaling.attn_factor": 2.0})
    assert is_same(serve(file, *EXACT), "llama")


def yarn_keys(**more):
    rope = YARN["rope_parameters"]
    keys = {
        "type": "yarn",
        "factor": rope["factor"],
        "original_context_length": rope["original_max_position_embeddings"],
    }
    scaling = {f"qwen3.rope.scaling.{key}": value for key, value in (keys | more).items()}
    return scaling | {"qwen3.rope.freq_base": rope["rope_theta"]}


def test_yarn_attn_factor_counts_only_in_stratas_own_first_files(serve, tmp_path):
    """Those have no `general.type`."""
    usual = 1 + 0.1 * math.log(YARN["rope_parameters"]["factor"])

    def error_of(name, keys):
        (tmp_path / name).mkdir()
        return error(serve(rewrite("qwen3", tmp_path / name / "m.gguf", keys=keys), *EXACT), YARN)

    ours = {"general.quantization_version": 2}
    assert error_of("theirs", yarn_keys(yarn_attn_factor=2.0) | ours | {"general.type": "model"}) < TOLERANCE
    assert error_of("usual", yarn_keys(yarn_attn_factor=usual) | ours) < TOLERANCE
    doubled = error_of("doubled", yarn_keys(yarn_attn_factor=2 * usual) | ours)
    assert doubled > 0.1 and doubled == pytest.approx(error_of("now", yarn_keys(attn_factor=2.0)), abs=TOLERANCE)


def test_a_conversion_states_attention_factor_as_llama_cpp_reads_it(tmp_path):
    folder = with_settings("qwen3", tmp_path, rope_parameters=YARN["rope_parameters"] | {"attention_factor": 3.0})
    run("strata", "convert", folder, tmp_path / "m.gguf")
    found = gguf.GGUFReader(tmp_path / "m.gguf").fields["qwen3.rope.scaling.attn_factor"].contents()
    assert found == pytest.approx(3 / (1 + 0.1 * math.log(YARN["rope_parameters"]["factor"])))


def test_missing_sampling_keys_take_llama_cpps_defaults(serve, tmp_path):
    def defaults(model):
        found = serve(model, "--lazy").get("/props").json()["default_generation_settings"]["params"]
        return [found[name] for name in ("temperature", "top_k", "top_p", "min_p")]

    assert defaults(MODELS / "llama/model.gguf") == pytest.approx([0.8, 40, 0.95, 0.05])
    folder = shutil.copytree(MODELS / "llama", tmp_path / "m")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 0}')
    assert defaults(folder) == pytest.approx([0.6, 0, 0.95, 0.05])


@pytest.mark.parametrize(("flags", "inputs"), [([], ["text"]), (["--vision"], ["text", "image"])])
def test_the_list_of_models_names_images_if_there_is_an_encoder(serve, flags, inputs):
    [entry] = serve(MODELS / "qwen3_5_moe", *flags).get("/v1/models").json()["data"]
    assert entry["architecture"]["input_modalities"] == inputs
