"""Model files that change under a running daemon, and the cache of conversions."""

import os
import shutil
import stat
import subprocess

import pytest
from harness import BIN, MODELS
from harness.asking import ask, failure
from harness.engine import complete, run, tops


@pytest.fixture
def weights(tmp_path):
    return shutil.copyfile(MODELS / "qwen3_moe/model.gguf", tmp_path / "weights.gguf")


@pytest.fixture
def env(tmp_path):
    return {"XDG_CACHE_HOME": tmp_path / "cache"}


def folder(path):
    return shutil.copytree(MODELS / "llama", path, ignore=shutil.ignore_patterns("*.gguf"))


def conversions(env):
    return sorted((env["XDG_CACHE_HOME"] / "strata").iterdir())


def answer(daemon):
    return tops(complete(daemon, [1, 2, 3], 4))


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_mapped_file_that_is_overwritten_is_named_and_loaded_again(serve, weights, keeps_time):
    daemon = serve(weights, "--mmap-experts")
    before, content = weights.stat(), weights.read_bytes()
    weights.write_bytes(content[:-100_000] + bytes(100_000))
    if keeps_time:
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"{weights} was changed" in failure(ask(daemon))["message"]
    assert answer(daemon) == answer(serve(weights, "--mmap-experts"))


def test_a_mapped_file_may_be_moved_replaced_or_given_another_mode(serve, weights, tmp_path):
    daemon = serve(weights, "--mmap-experts", "--cache-ram", "0")
    expected = answer(daemon)
    (other := tmp_path / "other").write_text("another model")
    for change in (
        lambda: weights.chmod(0o400),
        lambda: os.link(weights, tmp_path / "b"),
        lambda: other.replace(weights),
    ):
        change()
        assert answer(daemon) == expected
    assert len(daemon.starts()) == 1


def test_the_first_grammar_needs_no_file(serve, tmp_path):
    daemon = serve(folder(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    reply = ask(daemon, response_format={"type": "json_object"})
    assert reply.json()["choices"][0]["message"]["content"].startswith("{")


def test_a_damaged_conversion_is_made_anew_in_a_private_folder(serve, tmp_path, env):
    model = f"{folder(tmp_path / 'model')}:Q8_0"
    serve(model, env=env)
    [file] = conversions(env)
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    file.parent.chmod(0o755)
    assert ask(serve(model, env=env)).status == 200
    assert (file.read_bytes(), stat.S_IMODE(file.parent.stat().st_mode)) == (whole, 0o700)


def pull(model, env):
    return subprocess.Popen([BIN / "strata", "pull", model], env=os.environ | env, stdout=subprocess.DEVNULL)


def test_a_conversion_replaces_only_those_of_its_own_source_and_type(tmp_path, env):
    mine, namesake = folder(tmp_path / "a/model"), folder(tmp_path / "b/model")
    os.utime(namesake / "config.json", (0, 0))
    assert [pull(model, env).wait() for model in (f"{namesake}:Q8_0", f"{mine}:F16")] == [0, 0]
    others = set(conversions(env))
    for hour in range(1, 4):
        os.utime(mine / "config.json", (hour * 3600, hour * 3600))
        assert pull(f"{mine}:Q8_0", env).wait() == 0
        assert len(conversions(env)) == 3 and others < set(conversions(env))


def test_a_conversion_of_version_1_which_names_no_source_is_used_as_it_is(serve, tmp_path, env):
    model = folder(tmp_path / "model")
    assert pull(f"{model}:Q8_0", env).wait() == 0
    [file] = conversions(env)
    run("strata", "convert", model, tmp_path / "plain.gguf", "--type", "Q8_0")
    before = (tmp_path / "plain.gguf").replace(file).read_bytes()
    assert ask(serve(f"{model}:Q8_0", env=env)).status == 200
    assert b"strata.source" not in before and file.read_bytes() == before


def test_many_may_convert_at_once(tmp_path, env):
    model = folder(tmp_path / "model")
    for hour in range(5):
        os.utime(model / "config.json", (hour * 3600, hour * 3600))
        pulls = [pull(f"{model}:Q8_0", env) for _ in range(8)]
        assert [each.wait() for each in pulls] == [0] * 8 and len(conversions(env)) == 1


def test_a_switch_drops_the_configured_models_template(serve, tmp_path):
    (template := tmp_path / "mine.jinja").write_text("mine {{ messages }}")
    daemon = serve(MODELS / "llama", "--chat-template", template)
    for model, is_mine in [("qwen3", False), ("llama", True)]:
        daemon.admin("load", MODELS / model)
        assert daemon.get("/props").json()["chat_template"].startswith("mine") == is_mine
