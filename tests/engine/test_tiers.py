"""Experts that do not all fit in RAM, and weights that are widened where they do."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import wait_for
from harness.asking import ask, failure
from harness.engine import complete, ram_limit, random_tokens, resident_kib, run, tops

EXPERTS = 8 * 512
FLAGS = ("--device=cpu", "--max-context=4096", "--speculate=off", "--cache-ram=0")


@pytest.fixture
def model(tmp_path):
    run("strata-lab", "generate", "flash-next", tmp_path / "m.gguf", "--small", "--expert-count=512", "--layers=8")
    return tmp_path / "m.gguf"


def tiers(daemon, before=None):
    """The figures follow a request's last token, so they are waited for until they differ from those before it."""

    def latest():
        stats = daemon.status()["engine"]
        return stats and stats["running"] == 0 and stats["experts"] != before and stats["experts"]

    return wait_for(latest, "the figures")


def answers(daemon):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda length: tops(complete(daemon, random_tokens(length, length), 30)), (3, 40, 900)))


@pytest.mark.parametrize("share", [0.35, 0.6])
def test_the_answers_are_those_with_all_in_ram_and_the_limit_holds(serve, model, share):
    whole, short = serve(model, *FLAGS), serve(model, *FLAGS, ram_limit(model, share))
    assert "RAM holds up to" in short.log() and tiers(whole)["in_ram"] == EXPERTS
    # Such small experts lose nearly half of their room to whole sectors.
    before = tiers(short)
    assert share / 2.5 < before["in_ram"] / EXPERTS < share
    assert answers(short) == answers(whole)
    found = tiers(short, before)
    assert found["ram_hits"] > 0 < found["disk_hits"] and found["in_ram"] + found["on_disk"] == EXPERTS
    assert resident_kib(whole) - resident_kib(short) > (0.9 - share) * 95_000
    assert all(words in short.cli("status").stdout for words in ("in RAM, hit rate", "on disk, hit rate", "iB read"))
    assert re.search("expert_disk_hits_total [1-9]", short.get("/metrics").text)


def test_a_prompt_reads_only_what_is_missing_and_each_once(serve, model):
    daemon = serve(model, *FLAGS, "--cache-disk=0", ram_limit(model, 0.9))
    before = tiers(daemon)
    complete(daemon, random_tokens(500))
    read = (tiers(daemon, before)["read_bytes"] - before["read_bytes"]) / (before["read_bytes"] / before["in_ram"])
    assert 100 < read < before["on_disk"] + 512


def test_what_answers_use_stays_in_ram_and_is_there_again_after_a_restart(serve, model, tmp_path):
    def misses(daemon):
        before = tiers(daemon)
        complete(daemon, [1], 20)
        return tiers(daemon, before)["disk_hits"] - before["disk_hits"]

    flags = (*FLAGS, ram_limit(model, 0.6), "--cache-dir", tmp_path / "kept")
    daemon = serve(model, *flags)
    assert misses(daemon) > 100 and misses(daemon) == 0
    wait_for(lambda: any(path.stat().st_size for path in (tmp_path / "kept").rglob("experts-*.json")), "the scores")
    assert misses(serve(model, *flags)) == 0


def test_experts_yield_to_a_conversation_that_grows(serve, model):
    daemon = serve(model, "--device=cpu", "--kv=f32", "--max-context=8192", ram_limit(model, 0.6))
    before = tiers(daemon)
    complete(daemon, random_tokens(6000), 2)
    assert tiers(daemon, before)["in_ram"] < 0.85 * before["in_ram"]


def test_a_file_that_is_cut_short_is_named(serve, model):
    daemon = serve(model, *FLAGS, ram_limit(model, 0.6))
    os.truncate(model, model.stat().st_size // 2)
    assert f"{model} was changed" in failure(ask(daemon))["message"]


@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text(), reason="the portable kernels pack nothing")
def test_codebooks_are_looked_up_at_the_load_only_with_room_and_few_threads(serve, model):
    wide, *others = (
        serve(model, *FLAGS, *flags)
        for flags in (["--threads=2"], ["--threads=9"], ["--threads=2", ram_limit(model, 1.15)])
    )
    # 55 MiB of IQ3_S grow by 22%.
    assert all(resident_kib(wide) - resident_kib(other) > 8_000 for other in others)
    assert all(tiers(other)["in_ram"] == EXPERTS and answers(other) == answers(wide) for other in others)
