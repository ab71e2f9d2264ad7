"""One model on several cards. The stand-in's cards fault on each other's pointers, and CUDA's first is GPU 1."""

import json
import os
from itertools import groupby

import pytest
from cache.agent import ask, next_turn, opening, stop
from harness import MODELS
from harness.engine import TOLERANCE, cases, complete, distance, error, parity, random_tokens, run, tops
from stand_in import CUDA, MOE, after_requests, driver, events, gpu_stats, split_at_load

QWEN4 = MODELS / "qwen4_exp"
BOTH = (*CUDA[2:], "--device=cuda:0,1")


def layers(daemon):
    """By the card's number."""
    cards = gpu_stats(daemon)["cards"]
    return [(card["name"][-1], card["first_layer"], card["last_layer"]) for card in cards]


@pytest.fixture
def deep(tmp_path):
    run("strata-lab", "generate", "flash-next", tmp_path / "m.gguf", "--small", "--layers=8")
    return tmp_path / "m.gguf"


@pytest.mark.parametrize("model", [QWEN4, MODELS / "llama", MODELS / "granitemoe"])
def test_with_the_cache_off_two_cards_give_the_logits_of_one(serve, model):
    flags = ["--expert-cache=off", "--speculate=off"]
    one = serve(model, *CUDA, *flags, env=driver())
    two = serve(model, *BOTH, *flags, env=driver(cards=2))
    for prompt in random_tokens(5), random_tokens(140, seed=1):
        assert tops(complete(two, prompt, 3)) == tops(complete(one, prompt, 3))


def test_three_cards_with_caches_and_drafts_agree_with_transformers(serve):
    daemon = serve(QWEN4, *CUDA[2:], "--expert-cache=10", "--mtp=2", env=driver(cards=3))
    assert parity(daemon, QWEN4) < TOLERANCE
    gpu = gpu_stats(daemon, after_requests)
    assert len(gpu["cards"]) == 3 and gpu["hits"] and gpu["misses"]
    assert sum(card["cached_experts"] for card in gpu["cards"]) == gpu["cached_experts"]
    shown = [line for line in daemon.admin("status").splitlines() if line.startswith("card")]
    assert len(shown) == 3 and "Stand-in as GPU 2: layers " in shown[2] and " experts" in shown[2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--device auto", [("0", 0, 1), ("1", 2, 2), ("2", 3, 7)]),
        ("--device cuda:2,0", [("2", 0, 5), ("0", 6, 7)]),
        ("--gpu 0,2", [("0", 0, 1), ("2", 2, 7)]),
    ],
)
def test_layers_are_split_in_proportion_to_vram(serve, deep, flags, expected):
    daemon = serve(deep, *flags.split(), "--vram-reserve-mib=0", env=driver(cards=3, vram_mib="3000,800,1100"))
    assert layers(daemon) == expected


def test_each_card_holds_only_its_own_layers_and_a_token_crosses_once(serve, deep, tmp_path):
    def dense_bytes(name, *flags, **settings):
        daemon = serve(deep, *flags, "--speculate=off", env=driver(trace=tmp_path / name, **settings))
        return daemon, sum(
            int(event[2]) for event in split_at_load(tmp_path / name)[1] if event[1] == "pageable-upload"
        )

    _, on_one = dense_bytes("one", *CUDA)
    daemon, on_two = dense_bytes("two", *BOTH, cards=2)
    # Each has a copy of the codebook.
    assert on_two - on_one == 2048
    complete(daemon, [1])
    # One wait is for the residual, and one for the logits.
    gpu_stats(daemon, lambda gpu: gpu["syncs_per_step"] == 2)


def test_the_cards_work_on_successive_chunks_of_a_prompt_at_the_same_time(serve, tmp_path):
    trace = tmp_path / "trace"
    prompt = random_tokens(400)
    # There is no room for a longer chunk than the shortest.
    flags = ["--kv=f32", "--vram-reserve-mib=0", "--expert-cache=off", "--max-context=1024", "--vram-limit=78M"]
    daemon = serve(QWEN4, "--device=cuda:0,1", "--speculate=off", *flags, env=driver(cards=2, trace=trace))
    loading = len(events(trace))
    found = tops(complete(daemon, prompt))
    assert distance(found[0], tops(complete(serve(QWEN4, "--device=cpu", "--kv=f32"), prompt))[0]) < TOLERANCE
    cards = [event[-1] for event in events(trace)[loading:] if event[1] == "launch" and event[3] == "route"]
    chunks = len(cards) // (gpu_stats(daemon)["cards"][-1]["last_layer"] + 1)
    assert chunks == 4 and len(list(groupby(cards))) > 2 * chunks


def test_what_two_cards_have_cached_serves_one(serve, tmp_path):
    flags = ["--speculate=off", "--expert-cache=off", "--cache-dir", tmp_path]
    two = serve(QWEN4, *BOTH, *flags, env=driver(cards=2))
    known = ask(two, opening(50), max_tokens=1).prompt
    expected = ask(two, next_turn(opening(50), 5), max_tokens=2)
    stop(two)
    found = ask(serve(QWEN4, *CUDA, *flags, env=driver()), next_turn(opening(50), 5), max_tokens=2)
    assert found.cached >= known and dict(found.scores) == pytest.approx(dict(expected.scores), abs=1e-4)


@pytest.mark.parametrize("bad_card", [0, 1])
def test_a_fault_on_either_card_ends_the_engine(serve, tmp_path, bad_card):
    fault = tmp_path / "fault"
    daemon = serve(MOE, *BOTH, env=driver(cards=2, bad_card=bad_card, fault_file=fault))
    fault.touch()
    reply = daemon.post("/v1/completions", {"prompt": [1], "max_tokens": 1})
    assert reply.status == 503 and "an illegal memory access" in reply.text
    fault.unlink()
    daemon.admin("load")
    assert error(daemon, cases(MOE)[0]) < TOLERANCE and len(daemon.starts()) > 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"plant": "part:matvec", "bad_card": 1}, "differs from the CPU's"),
        ({"vram_mib": "2048,730"}, "of dense weights"),
    ],
)
def test_auto_leaves_out_a_card_that_is_of_no_use_but_a_named_one_ends_the_start(serve, launch, settings, reason):
    daemon = serve(MOE, env=driver(cards=2, **settings))
    assert layers(daemon) == [("1", 0, 2)] and len(daemon.starts()) == 1
    daemon.logs("GPU 0 is not used")
    assert reason in daemon.log()
    named = launch(MOE, "--device=cuda:0,1", env=driver(cards=2, **settings))
    assert named.exits() == 1 and "Slow stand-in as GPU 0: " in named.log() and reason in named.log()


@pytest.mark.parametrize(("cards", "reason"), [("0,0", "GPU 0 is named twice"), ("0,1,2,3", "has only 3 layers")])
def test_a_list_of_cards_that_cannot_be_is_refused(launch, cards, reason):
    daemon = launch(MOE, f"--device=cuda:{cards}", env=driver(cards=4))
    assert daemon.exits() == 1 and reason in daemon.log()


def test_the_doctor_shows_each_card(tmp_path):
    env = os.environ | driver(cards=2) | {"XDG_RUNTIME_DIR": str(tmp_path), "HF_HOME": str(tmp_path)}
    findings = json.loads(run("strata", "doctor", "--json", "--port=0", env=env))
    assert [finding["text"].split(",")[0][-5:] for finding in findings if finding["subject"] == "GPU"] == [
        "GPU 0",
        "GPU 1",
    ]
