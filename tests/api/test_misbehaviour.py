"""Models that loop, reason without end, or garble a call."""

import json

import pytest

from .dialects import CHAT, CLIENTS, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, ask
from .replay import XML_TEMPLATE, Replay, edit_json


def ending(route, reply):
    """The API's reason, and the tokens of the answer."""
    body = reply.json()
    tokens = body["usage"].get("output_tokens") or body["usage"]["completion_tokens"]
    if route == RESPONSES:
        return (body["incomplete_details"] or {}).get("reason"), tokens
    return body["stop_reason"] if route == MESSAGES else body["choices"][0]["finish_reason"], tokens


@pytest.mark.parametrize("route", [*ROUTES, COMPLETIONS])
def test_one_token_over_and_over_is_cut_unless_stops_are_ignored(replay, route):
    replay.daemon.script()
    cut = {MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}.get(route, "length")
    assert ending(route, replay.post(route, ask(route))) == (cut, 256)
    assert ending(route, replay.post(route, ask(route, max_tokens=400, ignore_eos=True))) == (cut, 400)


def test_a_cycle_is_cut_but_a_table_is_not(serve, model):
    edit_json(model / "config.json", lambda config: config.update(max_position_embeddings=8192))
    replay = Replay(serve(model, "--chat-template", XML_TEMPLATE, "--repeat-stop-tokens", "32", script={}))

    def answer(text):
        replay.says(text)
        return ending(CHAT, replay.post(CHAT, ask(CHAT)))

    table = "".join(f"| {row} |" + " 0 |" * 40 + "\n" for row in range(15)) + "| - | - |\n" * 100
    assert answer(f"</think>{table}")[0] == "stop"
    reason, tokens = answer("Wait, let me check again. " * 200)
    assert reason == "length" and tokens < 300
    reason, tokens = answer("</think>" + "I will now edit the file. " * 300)
    assert reason == "length" and tokens < 2100


def test_a_limit_of_0_cuts_nothing(serve, model):
    daemon = serve(model, "--repeat-stop-tokens", "0", script={})
    assert ending(CHAT, daemon.post(CHAT, ask(CHAT, max_tokens=600))) == ("length", 600)


@pytest.mark.parametrize("client", CLIENTS)
def test_reasoning_leaves_room_for_an_answer(replay, client):
    replay.daemon.script(tokens=list(range(32, 92)) * 4)
    talk = client(replay.url, stream=True)
    talk.say("Think.")
    answer = talk.answer(cap=200)
    assert len(answer.reasoning.strip()) == 150 and 40 < len(answer.text) < 50


@pytest.mark.parametrize("name", ["thinking_budget_tokens", "thinking_token_budget", "thinking_budget"])
def test_other_servers_names_for_the_budget(replay, name):
    assert replay.job(CHAT, ask(CHAT, **{name: 7}))["reasoning_budget"] == 7


def test_a_full_context_is_told_from_max_tokens(replay):
    replay.daemon.script(tokens=list(range(300)) * 7)
    for cap, reason in (100, "max_tokens"), (32000, "model_context_window_exceeded"):
        assert ending(MESSAGES, replay.post(MESSAGES, ask(MESSAGES, max_tokens=cap)))[0] == reason


@pytest.mark.parametrize("template", ["", XML_TEMPLATE.read_text()], ids=["hermes", "xml"])
def test_whatever_call_a_random_model_opens_is_well_formed(serve, model, template):
    if template:
        (model / "chat_template.jinja").write_text(template)
    replay = Replay(serve(model))
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]
    # It opens a call at once, and is keen to close whatever it has opened.
    bias = {382: 100} | {token: 12 for text in ["}", '"', "/", "<|im_end|>"] for token in replay.tokenize(text)}
    calls = 0
    for seed in range(20):
        body = ask(CHAT, tools=tools, seed=seed, logit_bias=bias, max_tokens=150, reasoning_effort="none")
        [choice] = replay.post(CHAT, body | {"parallel_tool_calls": False}).json()["choices"]
        assert not (choice["message"]["content"] or "").strip(), choice
        for call in choice["message"].get("tool_calls", []):
            assert call["function"]["name"] in ("read", "write")
            if choice["finish_reason"] == "tool_calls":
                calls += isinstance(json.loads(call["function"]["arguments"]), dict)
    assert calls > 3
