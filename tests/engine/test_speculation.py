"""Speculation changes how fast an answer comes, and never what it is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MODELS
from harness.engine import FAMILIES, chosen, complete, random_tokens, tops

# With so few tokens to choose from, guesses are often right and often wrong.
FEW = {"logit_bias": {"10": 30, "11": 27, "12": 27}}
REQUESTS = [
    FEW,
    {**FEW, "temperature": 1.5, "seed": 3},
    {"logit_bias": {"10": 30, "11": 24}, "temperature": 1, "seed": 4, "frequency_penalty": 0.01},
    {},
]


def answers(daemon):
    # The first draft from lookup is right at first and then wrong, however long a pass takes.
    found = [complete(daemon, [*range(30), 10, 10, 10, 10, 11, *range(30)], 60, logit_bias={"10": 100})]
    found += [complete(daemon, random_tokens(40 + 70 * n, n), 150, **request) for n, request in enumerate(REQUESTS)]
    # The next turn stands on what a rejected draft left in the cache.
    found.append(complete(daemon, random_tokens(40, 0) + chosen(found[1]) + [5], 20))
    return [(chosen(answer), tops(answer)) for answer in found]


def drafts(daemon):
    # The figures follow a request's last token, and come before the next one's first.
    complete(daemon, [1])
    stats = daemon.status()["engine"]
    return stats["accepted_tokens"], stats["drafted_tokens"]


def without_and_with(serve, family, *flags):
    return [serve(MODELS / family, "--device=cpu", "--threads=1", *more) for more in (["--speculate=off"], flags)]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granitemoe", ""),
        ("qwen3_5_moe", "--speculate=lookup"),
        ("qwen3_5_moe", "--speculate=mtp --mtp=1"),
        ("qwen4_exp", "--speculate=mtp --mtp=3"),
        ("qwen4_exp", ""),
        ("qwen3_next", "--mtp=3"),
        ("qwen3_5", "--mtp=2"),
        *((family, "--speculate=lookup") for family in FAMILIES if not family.startswith(("qwen", "granite"))),
    ],
)
def test_greedy_and_seeded_answers_are_the_same_as_without(serve, family, flags):
    plain, speculating = without_and_with(serve, family, *flags.split())
    assert answers(speculating) == answers(plain)
    accepted, drafted = drafts(speculating)
    assert 0 < accepted < drafted
    assert drafts(plain) == (0, 0)


def together(daemon):
    """Three long answers in each other's passes, and the fewest drafted tokens of any."""
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda n: complete(daemon, random_tokens(20 + 30 * n, n), 300, **REQUESTS[n]), range(3)))
    return [chosen(answer) for answer in found], min(answer["timings"].get("draft_n", 0) for answer in found)


@pytest.mark.parametrize(
    ("family", "flag"),
    [
        ("qwen4_exp", "--mtp=3"),
        ("qwen3_5_moe", "--mtp=9"),
        ("nemotron_h", "--speculate=lookup"),
        ("deepseek_v4", "--speculate=lookup"),
    ],
)
def test_requests_at_the_same_time_each_get_drafts_and_their_own_answers(serve, family, flag):
    plain, speculating = without_and_with(serve, family, flag)
    found, drafted = together(speculating)
    assert found == together(plain)[0]
    assert drafted > 100 if "mtp" in flag else drafts(speculating)[1] > 0


def test_a_grammar_gives_the_same_answer_as_without(serve):
    schema = {"type": "array", "items": {"enum": ["one and the same", "another"]}, "minItems": 12, "maxItems": 12}
    body = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "temperature": 0.3, "max_tokens": 600}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    plain, speculating = without_and_with(serve, "qwen3_5_moe", "--mtp=2")
    first, second = (daemon.post("/v1/chat/completions", body).json()["choices"] for daemon in (plain, speculating))
    assert first == second and drafts(speculating)[1] > 0


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--speculate", "mtp"], "the model has no MTP layer"),
        ("qwen4_exp", ["--mtp", MODELS / "llama/model.safetensors"], "holds no MTP layer"),
        ("qwen4_exp", ["--mtp", MODELS / "qwen3_5_moe/model.gguf"], "nextn.hnorm"),
        ("qwen4_exp", ["--mtp", "absent.gguf"], "absent.gguf: No such file"),
        ("llama", ["--mtp", MODELS / "qwen4_exp/model.gguf"], "no MTP layer for llama"),
    ],
)
def test_an_mtp_layer_that_cannot_be_had_is_named(launch, family, flags, message):
    daemon = launch(MODELS / family, *flags)
    assert daemon.exits() == 1 and message in daemon.log()
