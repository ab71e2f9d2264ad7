"""Flags, the config file, and the command line of the Python server."""

import json
import re
import subprocess

import pytest
from harness import BIN, MODELS, ROOT, TINY, wait_for
from harness.asking import ask
from harness.engine import chosen, complete
from prometheus_client.parser import text_string_to_metric_families

UPSTREAM = {
    "exe": "engine/strata",
    "cwd": str(TINY.parent),
    "model_name": "flash-iq3_s",
    "aliases": ["flash"],
    "tokenizer": "packs/iq3_s/tokenizer",
    "log": "flash.log",
    "gpu": 0,
    "port": 1,
    "parallel": 2,
    "before_load": ["test", "a b", "=", "a b"],
    "args": ["--pack", "packs/iq3_s", "--native", "model.gguf", "--expert-cache", "auto", "--prefill", "auto"]
    + ["--spec", "4", "--mtp", "mtp/rt", "--max-context", "262144", "--kv", "int8", "--vision"]
    + ["--vram-reserve-mib", "900", "--pool-workers", "1"],
    "vision": {"exe": "engine/strata-vision", "mmproj": "mmproj.gguf", "gpu": True},
}


@pytest.fixture
def configured(launch, tmp_path):
    def start(content, *flags, **options):
        text = content if isinstance(content, bytes) else json.dumps({"model": str(TINY)} | content).encode()
        (tmp_path / "config.json").write_bytes(text)
        return launch(None, "--config", tmp_path / "config.json", *flags, script={}, **options)

    return start


def engine_settings(daemon):
    return daemon.ready().received()[0]["Load"]


def warnings(daemon):
    """Those about settings: the tiny model's template earns one of its own, for knowing no tools."""
    daemon.logs("curl ")
    return re.findall("warning: (?!the chat template)(.*)", daemon.log())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_python_servers_file_starts_as_it_is_saved(configured, encoding, newline):
    daemon = configured(json.dumps(UPSTREAM, indent=2).replace("\n", newline).encode(encoding), "--engine", "strata")
    settings = engine_settings(daemon)
    expected = {"model": str(TINY), "kv": "int8", "expert_cache": "Auto", "parallel": 2, "threads": 2}
    expected |= {"max_context": 4096, "vram_reserve_bytes": 900 << 20, "device": {"Prefer": 0}}
    assert {key: settings[key] for key in expected} == expected
    assert daemon.get("/health").json()["model"] == "flash-iq3_s" and ask(daemon).status == 200
    mmproj, skipped, context, encoder = warnings(daemon)
    assert "mmproj.gguf" in mmproj and "no encoder" in encoder
    assert ": --pack, --prefill, --spec, exe, tokenizer, log, vision.exe, vision.gpu, --mtp with a folder" in skipped
    assert "262144" in context and "4096" in context


def test_the_python_servers_file_without_a_gguf_does_not_get_the_default_model(configured):
    daemon = configured(b'{"args": ["--pack", "packs/q2_0"]}', "--engine", "strata", "--offline")
    assert daemon.exits() == 1 and "config.json names no model" in daemon.log()


def moved(configured, *args, flags=(), **content):
    """A daemon with one of the Python server's files."""
    return configured({"args": list(args), **content}, "--engine", "strata", *flags)


def test_the_python_servers_switches_and_flags_of_several_values(configured):
    daemon = moved(configured, "--control-vector-layer-range", "4", "44", "--kv", "int8", mtp=False)
    assert [engine_settings(daemon)[key] for key in ("kv", "mtp_tokens")] == ["int8", 0]
    assert "--control-vector-layer-range" in warnings(daemon)[0]
    assert warnings(moved(configured, mtp=True).ready()) == []


def test_a_key_of_none_is_no_key_and_opens_the_network_only_for_the_python_servers_file(configured):
    assert ask(moved(configured, api_key="none", host="0.0.0.0").ready()).status == 200
    assert ask(configured({"api_key": "None"}).ready()).status == 200
    assert configured({"api_key": "none", "host": "0.0.0.0"}).exits() == 1
    keyed = configured({"api_key": "none"}, "--engine", "strata", env={"STRATA_API_KEY": "secret"}).ready()
    assert [ask(keyed, headers={"x-api-key": key}).status for key in ("none", "secret")] == [401, 200]


@pytest.mark.parametrize("command", ["false", "sleep 100"])
def test_a_command_before_the_load_may_be_allowed_to_fail(configured, command):
    settings = {"before_load": command, "before_load_timeout_s": 1}
    assert ask(moved(configured, **settings, before_load_ignore_failure=True).ready()).status == 200
    assert moved(configured, **settings).exits() != 0


def test_a_host_with_a_leading_dot_stands_for_all_below_it(configured):
    daemon = moved(configured, allowed_hosts=[".example.com"]).ready()
    expected = {"example.com": 200, "a.b.Example.com:80": 200, "badexample.com": 403, "example.com.evil.test": 403}
    assert {host: daemon.get("/status", {"Host": host}).status for host in expected} == expected


def test_the_python_servers_effort_and_image_size(configured):
    template, encoder = MODELS.parent / "templates/xml.jinja", MODELS / "qwen3_5_moe/mmproj.gguf"
    vision = {"mmproj": str(encoder), "max_tokens": 256}
    flags = ("--chat-template", template, "--model", encoder.with_name("model.gguf"))
    daemon = moved(configured, "--reasoning-effort", "low", flags=flags, vision=vision)
    assert engine_settings(daemon)["vision"]["image_tokens"] == 256 and ask(daemon).status == 200
    assert "Effort: low" in daemon.post("/detokenize", {"tokens": daemon.jobs()[0]["prompt"]}).text


def test_the_python_servers_penalties_cover_the_answers_last_64_tokens(configured, serve):
    daemon = moved(configured).ready()
    assert ask(daemon).status == 200 and daemon.jobs()[0]["sampling"]["penalty_last_n"] == 64
    first = []
    for flags in ("--engine", "strata"), ():
        daemon = serve(TINY, *flags)
        answers = [chosen(complete(daemon, list(range(370)), repetition_penalty=penalty)) for penalty in (1, 100)]
        first.append(answers[0] == answers[1])
    assert first == [True, False]


def test_the_python_servers_dashboards_find_their_metrics(configured):
    daemon = moved(configured).ready()
    usage = ask(daemon).json()["usage"]
    wait_for(daemon.requests, "the request's end")
    families = text_string_to_metric_families(daemon.get("/metrics/prometheus").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["llamacpp:prompt_tokens_total"] == usage["prompt_tokens"]
    assert (values["llamacpp:tokens_predicted_total"], values["llamacpp:requests_processing"]) == (4, 0)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"isa": None, "device": "Auto", "speculation": "Auto", "vram_limit_bytes": None, "kv": "f16"}),
        ("--isa avx2 --device cuda:1", {"isa": "avx2", "device": {"Cuda": [1]}}),
        ("--gpu 0,2", {"device": {"Cuda": [0, 2]}}),
        (
            "--device cuda --gpu-bypass graphs,tensor-cores",
            {"device": {"Cuda": []}, "gpu_bypass": ["Graphs", "TensorCores"]},
        ),
        ("--speculate lookup --device cpu", {"speculation": "Lookup", "device": "Cpu"}),
        ("--vram-limit .5G", {"vram_limit_bytes": 1 << 29}),
        ("--expert-cache 1.5G --vram-limit 12GiB", {"expert_cache": {"Bytes": 3 << 29}, "vram_limit_bytes": 12 << 30}),
        ("--expert-cache 40 --vram-reserve-mib 2", {"expert_cache": {"Experts": 40}, "vram_reserve_bytes": 2 << 20}),
        ("--expert-cache off --speculate off", {"expert_cache": "Off", "speculation": "Off"}),
    ],
)
def test_the_engines_flags_reach_it(launch, flags, expected):
    daemon = launch(TINY, *flags.split(), script={})
    settings = engine_settings(daemon)
    assert {key: settings[key] for key in expected} == expected and warnings(daemon) == []


def test_flags_override_the_environment_and_that_the_file(configured):
    content = {"args": ["--max-context", "512", "--kv", "f32"], "api_key": "file", "env": {"COLOUR": "red"}}
    daemon = configured(content, "--max-context", "256", env={"STRATA_API_KEY": "env"}, before="echo $COLOUR > seen")
    assert [engine_settings(daemon)[key] for key in ("max_context", "kv")] == [256, "f32"]
    assert [ask(daemon, headers={"x-api-key": key}).status for key in ("env", "file")] == [200, 401]
    assert (daemon.folder / "seen").read_text() == "red\n"


@pytest.mark.parametrize("seven", [7, 7.0, "7"])
def test_the_files_sampling_is_a_default_that_a_request_overrides(configured, seven):
    daemon = configured({"sampling": {"temperature": 0.25, "top_k": seven}, "parallel": seven}).ready()
    assert daemon.status()["parallel"] == 7
    assert ask(daemon, temperature=0.5).status == 200
    sampling = wait_for(daemon.jobs, "the job")[0]["sampling"]
    assert (sampling["temperature"], sampling["top_k"]) == (0.5, 7)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ({"paralel": 2}, "paralel; did you mean parallel?"),
        ({"model_nmae": "x"}, "did you mean model_name?"),
        ({"args": ["--max-contxt", "9"]}, "did you mean --max-context?"),
        ({"sampling": {"temprature": 1}}, "did you mean temperature?"),
        ({"flux_capacitor": {"on": True}}, "no such feature: flux_capacitor"),
        ({"args": ["--kv", "k8v4"]}, "int8 is used"),
    ],
)
def test_a_near_miss_starts_with_one_warning(configured, content, warning):
    [found] = warnings(configured(content).ready())
    assert warning in found


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\r\n  "port": 1,\r\n  "host" "x"\r\n}', "line 3"),
        (b'{\n"port": 1\n"lazy": true}', "line 3"),
        (b'{"port": 1,\n"port": 2}', "port is set a second time at line 2"),
        (b"[]", "an object of settings"),
        (b"", "the file is empty"),
        (b'{"model_name": "caf\xe9"}', "save it as UTF-8"),
        (b'{"x":' + b"[" * 100_000, "recursion limit"),
        (b" " * (2 << 20), "over the limit of 1 MiB"),
        ({"port": 70000}, "70000"),
        ({"parallel": 0}, "parallel"),
        ({"lazy": "maybe"}, "true or false"),
        ({"args": ["--kv int8"]}, "an item of its own"),
        ({"args": ["--max-context"]}, "--max-context needs"),
        ({"idle_unload": "soon"}, "such as 90s"),
        ({"sampling": {"top_p": 7}}, "top_p is 7"),
        ({"sampling": {"min_p": "n/a"}}, 'min_p must be a number, not "n/a"'),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_wrong_file_is_named_with_its_fault(configured, content, cause):
    daemon = configured(content)
    assert daemon.exits() == 1
    [line] = daemon.log().splitlines()
    assert "config.json" in line and cause in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--engine mock", "only the real engine"), ("--paralel 2", "--parallel"), ("--isa sse", "avx2")]
    + [("--cache-ram 8", "such as 512M"), ("--device gpu", "cuda:N"), ("--max-context -1", "--max-context")],
)
def test_wrong_usage_is_exit_status_2(flags, cause):
    done = subprocess.run([BIN / "stratad", *flags.split()], capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr


def test_the_manual_has_every_flag():
    flags = re.findall(r"^ +(--[a-z-]+)", subprocess.check_output([BIN / "stratad", "--help"], text=True), re.MULTILINE)
    manual = (ROOT / "docs/configuration.md").read_text()
    assert len(flags) > 30 and [flag for flag in flags if not re.search(f"`{flag}[ `]", manual)] == []
