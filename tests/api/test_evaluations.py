"""What evaluations and editors ask for: several choices, batches, a prompt's scores, and the middle of a text."""

import pytest
from harness import MODELS
from harness.engine import FAMILIES, TOLERANCE, UNROUNDED, cases, complete, distance, random_tokens

from .dialects import CHAT, COMPLETIONS, ask, openai_sdk
from .replay import IM_END, Replay, edit_json
from .test_requests import refusal


@pytest.mark.parametrize("family", FAMILIES)
def test_an_echoed_prompts_scores_match_transformers_even_if_it_is_cached(serve, family):
    daemon = serve(MODELS / family, *UNROUNDED)
    for case in cases(MODELS / family):
        prompt = case["prompt"] + case["tokens"]
        complete(daemon, prompt)
        scores = complete(daemon, prompt, 0, echo=True)["choices"][0]["logprobs"]
        assert scores["tokens"] == [f"token_id:{token}" for token in prompt] and scores["token_logprobs"][0] is None
        for place, expected in enumerate(case["top"], len(case["prompt"])):
            top = {name.removeprefix("token_id:"): value for name, value in scores["top_logprobs"][place].items()}
            assert distance(top, expected) < TOLERANCE
            assert abs(scores["token_logprobs"][place] - expected[str(prompt[place])]) < TOLERANCE


def test_a_batch_answers_each_prompt_as_if_alone(serve, model):
    daemon = serve(model, "--kv=f32", "--parallel=2", "--max-queue=0")
    prompts = [random_tokens(5 + 40 * seed, seed) for seed in range(6)]
    batch = complete(daemon, prompts, 4, echo=True)
    assert (batch["usage"]["prompt_tokens"], batch["usage"]["completion_tokens"]) == (sum(map(len, prompts)), 24)
    for index, (prompt, choice) in enumerate(zip(prompts, batch["choices"], strict=True)):
        [alone] = complete(daemon, prompt, 4, echo=True)["choices"]
        assert (choice["index"], choice["text"]) == (index, alone["text"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(alone["logprobs"]["token_logprobs"], abs=TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_several_choices_compute_their_prompt_once(serve, family):
    daemon = serve(MODELS / family, "--kv=f32")
    create = openai_sdk(daemon.url).chat.completions.create
    body = ask(CHAT, "Invent a name. " * 100, model="any", n=6, seed=1, temperature=2, max_tokens=8)
    whole = create(**body)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 6
    [logged] = daemon.requests()
    assert logged["prompt_tokens"] - logged["cached_tokens"] < 1.3 * whole.usage.prompt_tokens

    streamed = [""] * 6
    *chunks, last = create(**body, stream=True, stream_options={"include_usage": True})
    for [choice] in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.delta.content or ""
    assert (streamed, last.usage.total_tokens) == (texts, whole.usage.total_tokens)


def test_progress_and_drafts_are_reported(serve):
    daemon = serve(MODELS / "qwen3_5_moe", "--speculate=mtp", "--mtp=2")
    body = {"prompt": random_tokens(1500), "max_tokens": 20, "ignore_eos": True, "stream": True, "temperature": 0}
    events = list(daemon.post(COMPLETIONS, body | {"return_progress": True}).events())
    done = [event["prompt_progress"]["processed"] for event in events if "prompt_progress" in event]
    assert len(done) > 1 and done == sorted(done) and done[-1] <= events[0]["prompt_progress"]["total"] == 1500
    assert events[-1]["timings"]["draft_n"] > events[-1]["timings"]["draft_n_accepted"] >= 0
    assert "prompt_progress" not in daemon.post(COMPLETIONS, body).text


@pytest.fixture
def coder(serve, model):
    def rename(tokenizer):
        names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
        for token, name in zip(tokenizer["added_tokens"][-4:], names, strict=True):
            token["content"] = name

    edit_json(model / "tokenizer.json", rename)
    return Replay(serve(model, script={"tokens": []}))


def test_a_suffix_or_infill_asks_for_the_middle(coder):
    gap = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    assert coder.prompt(COMPLETIONS, {"prompt": "def f(", "suffix": "):"}) == gap
    body = {"input_prefix": "def f(", "input_suffix": "):", "input_extra": [{"filename": "a.py", "text": "A = 1"}]}
    assert coder.prompt("/infill", body | {"prompt": "x"}) == f"<|file_sep|>a.py\nA = 1\n<|file_sep|>\n{gap}x"
    assert {IM_END, 383} <= set(coder.job()["stop_tokens"])
    assert coder.job("/infill", {"input_prefix": "<|fim_middle|>"})["prompt"].count(382) == 1


def test_infill_ends_where_the_block_does(coder):
    coder.says("x)\n    a\n\n    b\n  c")
    body = {"input_prefix": "f(", "n_indent": 4}
    assert coder.post("/infill", body).json()["content"] == "x)\n    a\n\n    b\n"
    *pieces, last = coder.post("/infill", body | {"stream": True}).events()
    assert "".join(piece["content"] for piece in pieces) == "x)\n    a\n\n    b\n" and last["stop"]


def test_a_dangling_reference_refuses_a_format_but_not_a_tool(replay):
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Lost"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    assert "#/$defs/Lost" in refusal(replay.post(CHAT, ask(CHAT, response_format=wanted)))["message"]
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for choice in "auto", "required":
        assert replay.post(CHAT, ask(CHAT, tools=tools, tool_choice=choice)).status == 200
