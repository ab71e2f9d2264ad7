"""Cached prompts in VRAM, RAM and on disk, and the context that a card holds."""

import re

import pytest
from cache.agent import ask, long_model, next_turn, opening, stop, tiers
from harness import MODELS, wait_for
from harness.engine import TOLERANCE, UNROUNDED
from stand_in import CUDA, driver


@pytest.mark.parametrize("family", ["qwen3", "qwen4_exp", "gemma4", "glm5_next"])
def test_every_tier_gives_the_same_answer(serve, tmp_path, family):
    flags = [MODELS / family, *CUDA, "--activations=f32", "--speculate=off", "--expert-cache=off"]
    messages = opening(50)
    plain = serve(*flags, env=driver())
    ask(plain, messages, max_tokens=1)
    expected = ask(plain, next_turn(messages, 5), max_tokens=2)
    assert expected.cached > 32

    # With no RAM for them, idle pages get no VRAM either.
    daemon = serve(*flags, "--cache-dir", tmp_path, "--cache-ram=0", env=driver())
    ask(daemon, messages, max_tokens=1)
    stop(daemon)
    from_disk = ask(daemon.start().ready(), next_turn(messages, 5), max_tokens=2)
    assert from_disk.cached >= 64 and [token for token, _ in from_disk.scores] == [t for t, _ in expected.scores]
    assert [score for _, score in from_disk.scores] == pytest.approx([s for _, s in expected.scores], abs=1e-4)
    wait_for(lambda: tiers(plain).get("vram", {}).get("bytes"), "idle pages in VRAM")


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "deepseek_v4"])
def test_a_snapshot_brings_back_every_kind_of_state(serve, family):
    messages = opening(30)
    daemon = serve(MODELS / family, *CUDA, "--activations=f32", "--speculate=off", env=driver())
    ask(daemon, messages, max_tokens=1)
    answer = ask(daemon, next_turn(messages, 5), max_tokens=2)
    expected = ask(serve(MODELS / family, "--device=cpu", *UNROUNDED), next_turn(messages, 5), max_tokens=2)
    assert answer.cached > 32 and dict(answer.scores) == pytest.approx(dict(expected.scores), abs=TOLERANCE)


def test_a_context_that_the_card_cannot_hold_is_lowered(serve, tmp_path):
    daemon = serve(long_model("llama", tmp_path), *CUDA, "--vram-limit=128MiB", env=driver())
    context = int(re.search(r"the context is (\d+) tokens and not 262144, because VRAM", daemon.log())[1])
    # A token takes 1,536 bytes.
    assert 4096 < daemon.status()["max_context"] == context < (128 << 20) // 1536
