"""Every architecture against transformers, however it is stored, and the commands that work on a model's files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
from harness import MODELS
from harness.engine import (
    FAMILIES,
    TOLERANCE,
    UNROUNDED,
    along,
    cases,
    complete,
    error,
    parity,
    random_tokens,
    resident_kib,
    run,
    tops,
    typical_distance,
)
from harness.files import rewrite, with_settings

EXACT = ("--device", "cpu", *UNROUNDED)


@pytest.mark.parametrize("file", ["", "model.gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_parity(serve, family, file):
    assert parity(serve(MODELS / family / file, *EXACT), MODELS / family) < TOLERANCE


@pytest.mark.parametrize(
    ("isa", "needs"),
    [
        ("avx512-vnni", "avx512_vnni"),
        ("avx512", "avx512vl"),
        ("avx2-vnni", "avx_vnni"),
        ("avx2", "avx2"),
        ("neon", "asimddp"),
        ("portable", ""),
    ],
)
def test_each_instruction_set_has_parity_or_is_refused(launch, isa, needs):
    daemon = launch(MODELS / "qwen4_exp", *EXACT, "--isa", isa)
    if needs not in Path("/proc/cpuinfo").read_text():
        assert daemon.exits() == 1 and f"this CPU cannot run --isa {isa}" in daemon.log()
        return
    daemon.ready()
    assert f"({isa}," in daemon.status()["device"] and parity(daemon, MODELS / "qwen4_exp") < TOLERANCE


def test_yarn_matches_transformers(serve, tmp_path):
    reference = json.loads((MODELS / "qwen3/yarn.json").read_text())
    folder = with_settings("qwen3", tmp_path, rope_parameters=reference["rope_parameters"])
    assert error(serve(folder, *EXACT), reference) < TOLERANCE
    plain = with_settings("qwen3", tmp_path / "plain", rope_parameters={"rope_theta": 5000.0})
    assert error(serve(plain, *EXACT), reference) > 0.1
    for size in "--rope-scale=4", "--max-context=4096":
        flags = ("--rope-scaling=YaRN", "--yarn-orig-ctx=1024", size)
        assert error(serve(plain, *EXACT, *flags), reference) < TOLERANCE


def test_sparse_attention_selects_as_transformers_does_past_8192_tokens(serve, tmp_path):
    reference = json.loads((MODELS / "qwen4_exp/long.json").read_text())
    prompt = random_tokens(reference["length"])
    assert len(prompt) > 8192

    def error_with(name, **changes):
        folder = with_settings("qwen4_exp", tmp_path / name, **reference["settings"] | changes)
        return typical_distance(along(serve(folder, *EXACT), prompt, len(reference["top"])), reference["top"])

    assert error_with("sparse") < TOLERANCE
    assert error_with("dense", indexer_budget=16384) > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_batching_and_the_prefix_cache_change_no_bit(serve, family):
    model = f"{MODELS / family}:Q8_0"
    prompts = [random_tokens(600)[:n] + random_tokens(n % 50 + 1, n) for n in (0, 33, 300, 310, 599, 64, 590)]
    alone, together = serve(model, "--device=cpu", "--cache-ram=0"), serve(model, "--device=cpu", "--threads=3")
    expected = [tops(complete(alone, prompt, 20)) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: tops(complete(together, prompt, 20)), prompts)) == expected
    again = [complete(together, prompt, 20) for prompt in prompts]
    assert [tops(answer) for answer in again] == expected
    assert all(
        a["usage"]["prompt_tokens_details"]["cached_tokens"] == len(p) - 1 for a, p in zip(again, prompts, strict=True)
    )


def test_mapped_and_unpacked_weights_change_no_bit(serve, tmp_path):
    run("strata-lab", "generate", "flash-next", tmp_path / "m.gguf", "--small", "--expert-count=2000", "--layers=4")
    daemons = [
        serve(tmp_path / "m.gguf", "--device=cpu", *flags) for flags in ([], ["--no-repack"], ["--mmap-experts"])
    ]
    assert resident_kib(daemons[0]) - resident_kib(daemons[2]) > 150_000
    first, *others = (tops(complete(daemon, random_tokens(100), 10)) for daemon in daemons)
    assert others == [first, first]


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5_moe", "gpt_oss", "glm4_moe_lite", "deepseek_v4"])
def test_int8_kv_stays_within_its_bound(serve, family):
    f16, int8 = (
        along(serve(MODELS / family, "--device=cpu", "--activations=f32", "--kv", kv), random_tokens(500), 41)
        for kv in ("f16", "int8")
    )
    assert 0 < typical_distance(f16, int8) < 0.15


def test_an_idle_engine_holds_nothing_for_a_long_context(serve, tmp_path):
    run("strata-lab", "generate", "qwen36", tmp_path / "m.gguf", "--small")

    short, long = (serve(tmp_path / "m.gguf", "--device=cpu", "--max-context", size) for size in ("4096", "262144"))
    assert long.status()["max_context"] == 262144 and resident_kib(long) < resident_kib(short) + 4096


def test_a_sharded_folder_is_the_same_model(serve, tmp_path):
    folder = shutil.copytree(MODELS / "granitemoe", tmp_path / "m")
    stored = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").unlink()
    size = int.from_bytes(stored[:8], "little")
    entries = [item for item in json.loads(stored[8 : 8 + size]).items() if item[0] != "__metadata__"]
    for shard in range(2):
        header = json.dumps(dict(entries[shard::2])).encode()
        (folder / f"part{shard}.safetensors").write_bytes(
            len(header).to_bytes(8, "little") + header + stored[8 + size :]
        )
    places = {name: f"part{index % 2}.safetensors" for index, (name, _) in enumerate(entries)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert error(serve(folder, *EXACT), cases(folder)[1]) < TOLERANCE


def fuse(tensors):
    """As newer converters store them."""
    parts = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    parts |= {f"hc_{block}_down_inject": (f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")}
    parts["ffn_gate_up_exps"] = ("ffn_gate_exps", "ffn_up_exps")
    for layer in range(7):
        for fused, stems in parts.items():
            names = [f"blk.{layer}.{stem}.weight" for stem in stems]
            if all(name in tensors for name in names):
                tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate([tensors.pop(name) for name in names], axis=-2)


def test_a_split_gguf_with_fused_tensors_is_the_same_model(serve, launch, tmp_path):
    first = rewrite("qwen4_exp", tmp_path / "m.gguf", fuse, split_max_tensors=70)
    assert first.name == "m-00001-of-00003.gguf"
    assert error(serve(first, *EXACT), cases(MODELS / "qwen4_exp")[1]) < TOLERANCE
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    daemon = launch(first)
    assert daemon.exits() == 1 and "m-00002-of-00003.gguf: shard 2 of 3 is missing" in daemon.log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, 'the architecture "mamba" is not supported'),
        ({"change": lambda all: all.pop("blk.1.attn_k.weight")}, "no tensor blk.1.attn_k.weight"),
        (
            {"change": lambda all: all.update({"blk.0.attn_v.weight": np.ones((3, 5), "f4")})},
            "attn_v.weight has the shape [3, 5]",
        ),
        ({"change": lambda all: all.update({"blk.0.attn_q.bias": np.ones(8, "f4")})}, "a tensor blk.0.attn_q.bias"),
        ({"change": lambda all: all.update({"output_norm.weight": np.ones(8, "f8")})}, "unsupported weight type"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(launch, tmp_path, options, message):
    daemon = launch(rewrite("llama", tmp_path / "m.gguf", **options))
    assert daemon.exits() == 1 and message in daemon.log()


def test_weights_that_are_not_numbers_fail_the_request_and_not_the_engine(serve, tmp_path):
    daemon = serve(
        rewrite(
            "granitemoe",
            tmp_path / "m.gguf",
            lambda all: all.update({"blk.0.attn_v.weight": all["blk.0.attn_v.weight"] * np.nan}),
        )
    )
    reply = daemon.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1})
    assert reply.status == 500 and "not numbers" in reply.text and len(daemon.starts()) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversion_has_the_tensors_of_the_reference_converter(tmp_path, family):
    run("strata", "convert", MODELS / family, tmp_path / "m.gguf", "--type", "f32")
    ours, theirs = (
        {
            t.name: gguf.dequantize(t.data, t.tensor_type) if t.data.dtype == np.uint8 else t.data
            for t in gguf.GGUFReader(path).tensors
        }
        for path in (tmp_path / "m.gguf", MODELS / family / "model.gguf")
    )
    for tensors in ours, theirs:
        fuse(tensors)
        if family == "nemotron_h":
            # That converter reorders these rows for a rope that the model does not have.
            for name in "blk.3.attn_q.weight", "blk.3.attn_k.weight":
                tensors[name] = np.sort(tensors[name], axis=0)
    assert ours.keys() == theirs.keys()
    for name, data in ours.items():
        np.testing.assert_allclose(data.ravel(), theirs[name].ravel(), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_conversion_quantizes_as_the_gguf_package_does(tmp_path, kind):
    run("strata", "convert", MODELS / "granitemoe", tmp_path / "m.gguf", "--type", kind)
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(MODELS / "granitemoe/model.gguf").tensors}
    quantized = [tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors if tensor.tensor_type.name == kind]
    assert len(quantized) > 10
    for tensor in quantized:
        assert (tensor.data == gguf.quantize(exact[tensor.name], tensor.tensor_type)).all(), tensor.name
    with pytest.raises(AssertionError, match="exists; choose another name, or pass --force"):
        run("strata", "convert", MODELS / "llama", tmp_path / "m.gguf")


def test_inspect_gives_sizes_and_the_memory_for_a_context():
    def inspect(*flags):
        return json.loads(run("strata", "inspect", MODELS / "qwen3_5_moe/model.gguf", "--json", *flags))

    tensors = gguf.GGUFReader(MODELS / "qwen3_5_moe/model.gguf").tensors
    short, long = inspect("--max-context=64"), inspect("--max-context=3200", "--kv=int8")
    assert (short["architecture"], short["layers"], short["experts"]) == ("qwen35moe", 6, 8)
    assert short["weight_types"] == {"F32": {"tensors": len(tensors), "bytes": sum(t.n_bytes for t in tensors)}}
    # Two attention layers, each with two heads of 64.
    assert (short["kv_bytes"], long["kv_bytes"]) == (64 * 8 * 128, 3200 * 8 * 68)
    assert long["memory_bytes"] - short["memory_bytes"] == long["kv_bytes"] - short["kv_bytes"]
    assert "Q8_0" in run("strata", "inspect", f"{MODELS / 'llama'}:Q8_0")


def test_bench_measures_each_depth():
    flags = ["--device=cpu", "--json", "--depths=100,0", "--prompt=20", "--answer=5"]
    report = json.loads(run("strata", "bench", MODELS / "qwen4_exp", *flags))
    assert [result["depth"] for result in report["results"]] == [0, 100] and report["bytes_per_second"] > 0
    assert all(
        result["prefill_tokens_per_second"] > 0 < result["decode_tokens_per_second"] for result in report["results"]
    )
