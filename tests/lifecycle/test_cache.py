"""`strata pull`, `list` and `rm`."""

import json
import os
import subprocess

import harness.hub
import pytest
from harness import BIN, MODELS, TINY
from harness.asking import ask
from harness.sandbox import Terminal, isolated

WEIGHTS = (MODELS / "granitemoe/model.safetensors").read_bytes()


@pytest.fixture
def strata(hub):
    def run(*words, fails=None):
        done = subprocess.run([BIN / "strata", *words, "--json"], env=os.environ | hub.env, capture_output=True)
        if fails:
            assert done.returncode == 1 and fails in done.stderr.decode(), done.stderr
            return None
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def names(strata):
    return [(model["name"], model["architecture"]) for model in strata("list")]


def test_pull_readies_a_model_and_rm_frees_all_of_it(strata, serve, hub):
    assert strata("list") == []
    path = strata("pull", "owner/tiny:Q8_0")["path"]
    source, converted = strata("list")
    assert (source["name"], source["bytes"]) == ("owner/tiny", sum(map(len, hub.files.values())))
    assert (converted["name"], converted["path"], converted["bytes"]) == (
        "owner/tiny:Q8_0",
        path,
        os.stat(path).st_size,
    )
    daemon = serve("owner/tiny:Q8_0", "--offline", env=hub.env)
    assert ask(daemon).status == 200 and "quantizing" not in daemon.log()

    strata("pull", "owner/tiny:Q4_0")
    assert strata("rm", "owner/tiny:q8_0")["freed_bytes"] == converted["bytes"]
    assert names(strata) == [("owner/tiny", "granitemoe"), ("owner/tiny:Q4_0", "granitemoe")]
    strata("rm", "owner/tiny")
    assert [path for path in hub.home.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    assert ask(daemon).status == 200


def test_quants_of_one_repository_come_and_go_one_by_one_across_its_revisions(strata, serve, hub, monkeypatch):
    hub.files = {"tiny-F16.gguf": TINY.read_bytes(), "big/tiny-BF16.gguf": (MODELS / "qwen3/model.gguf").read_bytes()}
    strata("pull", "owner/tiny:F16")
    monkeypatch.setattr(harness.hub, "COMMIT", "1" * 40)
    strata("pull", "owner/tiny:BF16")
    assert names(strata) == [("owner/tiny:BF16", "qwen3"), ("owner/tiny:F16", "llama")]
    serve("owner/tiny:F16", "--offline", env=hub.env)
    strata("pull", "owner/tiny:F16")
    assert strata("rm", "owner/tiny:F16")["freed_bytes"] == TINY.stat().st_size
    assert names(strata) == [("owner/tiny:BF16", "qwen3")] and hub.offsets == [0, 0]


def test_pull_finds_damage_and_mends_it(strata, hub):
    folder = strata("pull", "owner/tiny")["path"]
    strata("pull", "owner/tiny")
    assert hub.offsets == [0]
    with open(f"{folder}/model.safetensors", "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"rust")
    strata("pull", "owner/tiny")
    with open(f"{folder}/model.safetensors", "rb") as weights:
        assert (weights.read(), hub.offsets) == (WEIGHTS, [0, 0])


def test_pull_shows_a_bar_and_resumes(strata, hub):
    hub.stall_after = 200_000
    with Terminal([BIN / "strata", "pull", "owner/tiny"], hub.env) as terminal:
        terminal.shows("downloading [")
        harness.wait_for(lambda: [model["bytes"] for model in strata("list")] == [200_000], "a part of the weights")
        strata("rm", "owner/tiny", fails="is being downloaded")
    assert names(strata) == [("owner/tiny", None)]
    hub.stall_after = None
    strata("pull", "owner/tiny")
    assert (names(strata), hub.offsets) == ([("owner/tiny", "granitemoe")], [0, 200_000])


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(strata, hub):
    strata("pull", "owner/tiny:Q4_K_M", fails="cannot quantize to Q4_K_M")
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    strata("pull", "owner/tiny", fails='the architecture "mamba" is not supported')
    assert (hub.offsets, strata("list")) == ([], [])


def test_rm_deletes_nothing_outside_the_cache(strata, hub, tmp_path):
    (own := tmp_path / "own.gguf").write_bytes(TINY.read_bytes())
    snapshot = strata("pull", "owner/tiny")["path"]
    os.symlink(own, f"{snapshot}/linked-F16.gguf")
    os.symlink(tmp_path, f"{snapshot}/folder")
    for name in (own, tmp_path, "owner", "owner/tiny/../tiny", "owner/tiny:Q8_0", ""):
        strata("rm", name, fails="is not in the cache")
    assert strata("rm", "owner/tiny:F16")["freed_bytes"] == 0
    strata("rm", "owner/tiny")
    assert own.exists()


@pytest.mark.parametrize(
    ("spare_bytes", "cause"), [(-100_000, "is free; make room, or set HF_HOME"), (100_000, "No space left on device")]
)
def test_a_full_disk_is_named_in_a_download_and_in_a_conversion(hub, spare_bytes, cause):
    hub.home.mkdir()
    mount = f"mount -t tmpfs -o size={len(WEIGHTS) + spare_bytes} none {hub.home}"
    done = isolated(["sh", "-c", f"{BIN}/strata pull owner/tiny:Q8_0; {BIN}/strata list"], mount, hub.env)
    [message] = done.stderr.splitlines()
    assert cause in message and str(hub.home) in message and "Q8_0" not in done.stdout
