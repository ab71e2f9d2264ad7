"""Cached prompts that outlive their engine."""

import json
import os
import shlex
import shutil
import signal
import stat

import pytest
from harness import BIN, MODELS, wait_for
from harness.engine import FAMILIES, run
from vision.asking import CHAT, user
from vision.pictures import saved as encoded
from vision.pictures import sign

from .agent import KINDS, SLACK, ask, long_model, next_turn, opening, stop, tiers

MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def keep(serve, folder):
    return lambda model, *flags, **options: serve(model, "--device=cpu", "--cache-dir", folder, *flags, **options)


def held(folder):
    return sum(file.stat().st_size for file in folder.glob("*.kv"))


def saved(keep, model, messages, *flags, **more):
    daemon = keep(model, *flags)
    answer = ask(daemon, messages, **more)
    stop(daemon)
    return answer


def crash(daemon):
    wait_for(lambda: tiers(daemon).get("disk_written_bytes"), "the conversation to be saved")
    os.kill(daemon.starts()[-1], signal.SIGKILL)
    wait_for(lambda: len(daemon.starts()) == 2, "a new engine")


def switch_and_back(daemon):
    model = daemon.status()["model"]
    daemon.admin("load", MODELS / "qwen3")
    ask(daemon, opening(100))
    daemon.admin("load", model)


ENDINGS = {
    "unload": lambda daemon: daemon.admin("unload"),
    "switch": switch_and_back,
    "crash": crash,
    "restart": lambda daemon: (stop(daemon), daemon.start().ready()),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("family", KINDS)
def test_a_conversation_outlives_its_engine(serve, keep, family, ending):
    daemon = keep(MODELS / family)
    known = ask(daemon, opening(700)).prompt
    ENDINGS[ending](daemon)
    answer = ask(daemon, next_turn(opening(700)))
    assert answer.cached >= known - SLACK
    assert answer.scores == ask(serve(MODELS / family, "--device=cpu"), next_turn(opening(700))).scores


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_cache_comes_back_from_disk(serve, keep, family):
    messages = opening(1100)
    saved(keep, MODELS / family, messages)
    answer = ask(keep(MODELS / family), next_turn(messages))
    assert answer.cached >= 1100 - SLACK
    assert answer.scores == ask(serve(MODELS / family, "--device=cpu"), next_turn(messages)).scores


def test_prompts_are_kept_by_default_in_private_files_and_not_with_a_budget_of_0(launch, tmp_path):
    for flags, is_kept in (["--cache-disk=0"], False), ([], True):
        daemon = launch(MODELS / "llama", "--idle-unload=0.2", *flags, env={"XDG_CACHE_HOME": tmp_path}, disk=True)
        known = ask(daemon.ready(), opening(300)).prompt
        daemon.reaches("unloaded")
        assert (ask(daemon, opening(300)).cached >= known - SLACK) == is_kept == (tmp_path / "strata").exists()
    stop(daemon)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "strata/prompts").iterdir()}
    assert modes == {0o600} and stat.S_IMODE((tmp_path / "strata/prompts").stat().st_mode) == 0o700


@pytest.mark.parametrize("family", KINDS)
def test_a_conversation_larger_than_ram_is_read_from_disk_and_written_once(serve, keep, folder, family):
    daemon = keep(MODELS / family, "--cache-ram=200KiB")
    messages = opening(400)
    answer = ask(daemon, messages)
    for _ in range(5):
        wait_for(lambda: tiers(daemon).get("ram", {}).get("bytes", MIB) <= 200 << 10, "RAM to keep its budget")
        known = answer.prompt
        messages = next_turn(messages, 300)
        answer = ask(daemon, messages)
        assert answer.cached >= known - SLACK
    assert answer.scores == ask(serve(MODELS / family, "--device=cpu"), messages).scores
    wait_for(lambda: tiers(daemon)["disk"]["bytes"] == held(folder), "the disk")
    # What is computed again because that is quicker than reading it is also written again.
    assert held(folder) / 2 < tiers(daemon)["disk_written_bytes"] < 1.1 * held(folder)
    assert " in RAM, " in daemon.admin("status") and "of 10.00 GiB on disk" in daemon.admin("status")


def test_only_the_same_weights_settings_and_caller_share_a_prompt(keep, tmp_path):
    model = long_model("llama", tmp_path)
    messages = opening(300)
    known = saved(keep, model, messages).prompt
    assert saved(keep, model, messages).cached >= known - SLACK
    assert saved(keep, model, messages, "--kv=int8").cached == 0
    assert saved(keep, model, messages, "--isa=portable").cached == 0
    assert saved(keep, model, messages, cache_salt="mine").cached == 0
    assert saved(keep, model, messages, "--api-key=k", headers={"Authorization": "Bearer k"}).cached == 0
    other_build = shutil.copy(BIN / "stratad", tmp_path)
    assert saved(keep, model, messages, "--engine-program", other_build).cached == 0

    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"]["factor"] = 2.0
    (model / "config.json").write_text(json.dumps(config))
    assert saved(keep, model, messages).cached == 0

    weights = model / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(64))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert saved(keep, model, messages).cached == 0


def test_an_image_is_known_by_its_content(keep):
    def showing(word):
        return [user(CHAT, encoded(sign(word, (96, 96))), "Q" * 200)]

    model = MODELS / "qwen3_5_moe"
    first = saved(keep, model, showing("A"), "--vision")
    daemon = keep(model, "--vision")
    assert ask(daemon, showing("B")).cached == 0
    again = ask(daemon, showing("A"))
    assert again.cached >= first.prompt - SLACK and again.scores == first.scores


DAMAGE = {
    "cut": lambda file: os.truncate(file, 100),
    "one bit": lambda file: file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1])),
    "another version": lambda file: file.write_bytes(b"STRATAKV\2" + file.read_bytes()[9:]),
    "another's contents": lambda file: file.write_bytes(file.read_bytes()[:16] + bytes(32) + file.read_bytes()[48:]),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_cost_only_time_and_are_written_again(keep, folder, damage):
    first = saved(keep, MODELS / "qwen4_exp", opening(300))
    for file in list(folder.iterdir()):
        DAMAGE[damage](file)
    again = saved(keep, MODELS / "qwen4_exp", opening(300))
    assert (again.cached, again.scores) == (0, first.scores)
    assert saved(keep, MODELS / "qwen4_exp", opening(300)).cached >= first.prompt - SLACK


def test_two_daemons_share_a_folder_and_its_budget_and_leave_other_files_alone(keep, folder, pool):
    folder.mkdir()
    (folder / "thesis.kv").write_bytes(b"")
    daemons = [keep(MODELS / "llama", "--cache-disk=2", "--cache-ram=0") for _ in range(2)]
    list(pool.map(lambda number: ask(daemons[number % 2], opening(600, number)), range(12)))
    known = ask(daemons[0], opening(600, "last")).prompt
    stop(daemons[0])
    assert ask(daemons[1], opening(600, "last")).cached >= known - SLACK
    stop(daemons[1])
    assert MIB < held(folder) <= 2 * MIB and (folder / "thesis.kv").exists()


def test_a_full_disk_only_shrinks_the_cache(keep, folder):
    folder.mkdir()
    mount = f'mount -t tmpfs -o size=1m none {folder} && exec {BIN}/stratad "$@"'
    daemon = keep(MODELS / "llama", "--cache-ram=0", before=f'exec unshare -rm sh -c {shlex.quote(mount)} sh "$@"')
    for number in range(5):
        known = ask(daemon, opening(600, number)).prompt
    wait_for(lambda: tiers(daemon).get("disk_written_bytes", 0) > MIB // 2 and not tiers(daemon)["ram"]["bytes"], "it")
    assert ask(daemon, opening(600, 4)).cached >= known - SLACK
    assert tiers(daemon)["disk"]["bytes"] < MIB and len(daemon.starts()) == 1


def test_a_folder_that_takes_no_files_costs_only_time(serve, keep, tmp_path):
    (tmp_path / "file").touch()
    unusable = serve(MODELS / "llama", "--cache-dir", tmp_path / "file/prompts")
    assert "no prompts are kept on disk" in unusable.log() and "--cache-dir" in unusable.log()
    for daemon in unusable, keep(MODELS / "llama", before="ulimit -f 8"):
        known = ask(daemon, opening(300)).prompt
        assert ask(daemon, opening(300)).cached == known - 1
        stop(daemon)
        assert len(daemon.starts()) == 1 and "error" not in daemon.log().replace("os error", "")


def test_a_stop_in_the_middle_of_a_request_saves_and_keeps_its_deadline(keep):
    daemon = keep(MODELS / "llama", "--stop-timeout=2")
    known = ask(daemon, opening(300)).prompt
    reply = daemon.post("/v1/completions", {"prompt": [5] * 4000, "max_tokens": 90, "stream": True})
    stop(daemon)
    reply.close()
    assert "ignores SIGTERM" not in daemon.log()
    assert ask(daemon.start().ready(), opening(300)).cached >= known - SLACK


def test_the_command_shows_and_clears_the_folder_with_or_without_a_daemon(keep, folder):
    saved(keep, MODELS / "llama", opening(300))
    shown = json.loads(run("strata", "cache", "--cache-dir", folder, "--json"))
    assert shown == {"folder": str(folder), "files": len(list(folder.iterdir())), "bytes": held(folder)}
    daemon = keep(MODELS / "llama")
    assert json.loads(daemon.admin("cache", "--json")) == shown
    ask(daemon, opening(300, "unsaved"))
    assert daemon.admin("cache", "clear").startswith("removed ")
    stop(daemon)
    assert held(folder) == 0
    saved(keep, MODELS / "llama", opening(300))
    run("strata", "cache", "clear", "--cache-dir", folder)
    assert held(folder) == 0
