"""Turns with reasoning and XML calls, replayed through every dialect."""

import json

import pytest

from .dialects import CHAT, CLIENTS, MESSAGES, RESPONSES, Answer, anthropic_sdk, ask, openai_sdk
from .replay import IM_END

EDIT = {
    "name": "edit",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}},
}
CHAT_TOOLS = [{"type": "function", "function": EDIT}]


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


TURN = f"Two 🦩 edits.\n</think>\n\nOn it.\n\n{call('edit', path='7', line=7)}\n{call('edit')}"

each_client = pytest.mark.parametrize("client_class", CLIENTS)
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@each_client
@each_mode
def test_a_tool_loop_whose_second_prompt_repeats_the_first_turn_exactly(replay, client_class, stream):
    client = client_class(replay.url, stream, [EDIT])
    client.say("Fix it.")
    replay.says(TURN, cached=5)
    first = client.answer()
    assert first == Answer("Two 🦩 edits.", "On it.", [("edit", {"path": "7", "line": 7}), ("edit", {})], "calls")
    assert (first.prompt_tokens, first.cached_tokens) == (len(replay.job()["prompt"]), 5)
    assert len(set(client.call_ids)) == 2
    first_prompt = replay.prompt()

    client.return_results("Done.", "No path.")
    replay.says("Hm.\n</think>\n\nFixed.")
    assert client.answer() == Answer("Hm.", "Fixed.", [], "stop")
    results = "".join(
        f"<|im_start|>user\n<tool_response>\n{text}\n</tool_response><|im_end|>\n" for text in ("Done.", "No path.")
    )
    assert replay.prompt() == f"{first_prompt}{TURN}<|im_end|>\n{results}<|im_start|>assistant\n<think>\n"
    job = replay.job()
    assert job["turn_ends"] == [at + 1 for at, token in enumerate(job["prompt"]) if token == IM_END]


@each_client
@each_mode
def test_a_call_cut_by_the_cap_says_so_and_can_be_sent_back(replay, client_class, stream):
    client = client_class(replay.url, stream, [EDIT])
    client.say("Fix it.")
    replay.says(TURN)
    answer = client.answer(cap=len(replay.tokenize(TURN.partition("<parameter=line>")[0])))
    assert (answer.text, answer.end) == ("On it.", "length")
    client.return_results("Bad arguments.")
    assert client.answer().end == "calls"


def test_a_call_that_the_model_breaks_off_is_not_offered_for_running(replay):
    replay.says("</think><tool_call>\n<function=edit>\n<parameter=path>\nhalf")
    assert replay.post(CHAT, ask(CHAT, tools=CHAT_TOOLS)).json()["choices"][0]["finish_reason"] == "stop"
    [item] = replay.post(RESPONSES, ask(RESPONSES, tools=[{"type": "function", **EDIT}])).json()["output"]
    assert item["status"] == "incomplete"


def test_one_call_only_when_parallel_calls_are_off(replay):
    replay.says(TURN)
    [choice] = replay.post(CHAT, ask(CHAT, tools=CHAT_TOOLS, parallel_tool_calls=False)).json()["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")


def test_tool_choice_none_keeps_the_prompt_and_bans_the_call(replay):
    usual = replay.prompt(CHAT, ask(CHAT, tools=CHAT_TOOLS))
    replay.says(TURN)
    [choice] = replay.post(CHAT, ask(CHAT, tools=CHAT_TOOLS, tool_choice="none")).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("On it.", "stop")
    assert "tool_calls" not in choice["message"]
    assert replay.prompt() == usual
    assert replay.job()["sampling"]["logit_bias"] == [[*replay.tokenize("<tool_call>"), -1e9]]


def test_allowed_tools_and_hosted_tools(replay):
    tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "other"}}]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "other"}}]}
    job = replay.job(CHAT, ask(CHAT, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}))
    assert "other>" in job["grammar"]["lark"] and "edit>" not in job["grammar"]["lark"]
    search = {"type": "web_search_20250305", "name": "web_search"}
    job = replay.job(MESSAGES, ask(MESSAGES, tools=[search]))
    assert job["grammar"] is None and "web_search" not in replay.prompt()


def test_codex_gets_custom_and_namespaced_calls_and_its_reasoning_back(replay):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [
        patch,
        {"type": "namespace", "name": "mcp__ide", "description": "", "tools": [{"type": "function", **EDIT}]},
    ]
    options = {"tools": tools, "reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    diff = '+ "a"\n- b'
    turn = f"Plan.\n</think>\n\n{call('patch', input=diff)}\n{call('mcp__ide__edit', line=1)}"
    replay.says(turn)
    events = list(openai_sdk(replay.url).responses.create(model="any", input="Hi.", stream=True, **options))
    assert "start: X" in replay.prompt()

    def deltas(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    thought, custom, function = events[-1].response.output
    assert thought.summary[0].text == deltas("reasoning_summary_text") == "Plan."
    assert (custom.type, custom.input, deltas("custom_tool_call_input")) == ("custom_tool_call", diff, diff)
    assert (function.namespace, function.name, json.loads(function.arguments)) == ("mcp__ide", "edit", {"line": 1})

    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    history = [{"role": "user", "content": "Hi."}, sealed, custom.to_dict(), function.to_dict()]
    assert turn in replay.prompt(RESPONSES, {"input": history, **options})


@pytest.mark.parametrize(
    ("route", "hints", "effort", "thinks"),
    [
        (CHAT, {}, None, True),
        (CHAT, {"reasoning_effort": "low"}, "low", True),
        (CHAT, {"reasoning_effort": "high"}, "xhigh", True),
        (CHAT, {"reasoning_effort": "none"}, None, False),
        (CHAT, {"reasoning_effort": "unheard-of", "verbosity": 7}, None, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, None, False),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}, "xhigh", True),
        (RESPONSES, {"reasoning": {"effort": "minimal"}}, None, False),
        (MESSAGES, {}, None, False),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, None, False),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "xhigh", True),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low", True),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4096}}, None, True),
    ],
)
def test_reasoning_hints_reach_the_template(replay, route, hints, effort, thinks):
    prompt = replay.prompt(route, ask(route, **hints))
    assert prompt.startswith("<|im_start|>system\n" + (f"Effort: {effort}." if effort else "<|im_end|>"))
    assert prompt.endswith("<think>\n" if thinks else "</think>\n\n")


def test_a_spent_budget_ends_the_reasoning(replay):
    replay.says("12345")
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    reply = replay.post(CHAT, ask(CHAT, reasoning_budget_tokens=3, max_tokens=50, response_format=schema)).json()
    message, (first, second) = reply["choices"][0]["message"], replay.daemon.jobs()[-2:]
    assert (message["reasoning_content"], message["content"]) == ("123", "12345")
    added = replay.tokenize("123\n</think>\n\n")
    assert (second["prompt"], second["max_tokens"]) == (first["prompt"] + added, 50 - len(added))
    starts = [job["grammar"]["lark"].splitlines()[0] for job in (first, second)]
    assert ["thought" in start for start in starts] == [True, False]
    assert reply["usage"]["prompt_tokens"] == len(first["prompt"])
    assert reply["usage"]["completion_tokens"] == len(added) + 6
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_last_assistant_message_is_continued(replay):
    replay.says(" is blue.")
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "The sky"}]
    [block] = anthropic_sdk(replay.url).messages.create(model="any", messages=messages, max_tokens=50).content
    assert block.text == " is blue."
    prompt = replay.prompt()
    assert prompt.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nThe sky")
    assert replay.prompt(CHAT, {"messages": messages, "continue_final_message": True}) == prompt
