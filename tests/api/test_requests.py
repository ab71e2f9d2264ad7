"""Options, refusals and streams that wait."""

import http.client
import json

import pytest
from harness import MODELS, wait_for

from .dialects import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, anthropic_sdk, ask, openai_sdk
from .replay import IM_END, Replay, edit_json

ALL_ROUTES = [*ROUTES, COMPLETIONS]


def refusal(reply):
    assert reply.status == 400, reply.text
    assert reply.json()["type"] == "error"
    return reply.json()["error"]


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_sampling_options_reach_the_engine(replay, route):
    same = {"temperature": 0.5, "top_k": 3, "top_p": 0.25, "min_p": 0.125, "seed": 2**63, "penalty_last_n": 9}
    same |= {"repetition_penalty": 1.5, "presence_penalty": 1.0, "frequency_penalty": -1.0}
    job = replay.job(route, ask(route, **same, logit_bias={"5": -100}, ignore_eos=True, max_tokens=7, unknown=[1]))
    assert job["sampling"] == same | {"logit_bias": [[5, -100]], "spares_prompt": False}
    assert (job["stop_tokens"], job["max_tokens"]) == ([], 7)


@pytest.mark.parametrize("cap", [None, 0, -1, 10**9])
def test_no_cap_or_a_huge_one_means_the_rest_of_the_context(replay, cap):
    job = replay.job(CHAT, ask(CHAT, max_tokens=cap))
    assert (len(job["prompt"]) + job["max_tokens"], job["stop_tokens"]) == (2048, [377, IM_END])


def test_defaults_come_from_the_model_then_the_config_then_the_request(serve, model, tmp_path):
    edit_json(model / "generation_config.json", lambda it: it.update(temperature=0.5, top_k=20, top_p=0.75))
    (config := tmp_path / "config.json").write_text(json.dumps({"sampling": {"top_k": 5, "top_p": 0.5}}))
    replay = Replay(serve(model, "--config", config, script={"tokens": []}))
    first, second = (replay.job(CHAT, ask(CHAT, top_p=0.25))["sampling"] for _ in range(2))
    assert (first["temperature"], first["top_k"], first["top_p"]) == (0.5, 5, 0.25)
    assert first["seed"] != second["seed"]


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "narrator", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (CHAT, {"n": 1025}, "n"),
        (MESSAGES, {"n": 2}, "n"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": 1e300}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"logit_bias": {"384": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias.word"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.schema"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"enum": [0] * 600_000}}}},
            "text.format.schema",
        ),
        (CHAT, {"documents": [{"text": "A fact."}]}, "documents"),
        (CHAT, {"top_n_sigma": 1}, "top_n_sigma"),
        (CHAT, {"tools": [{"type": "shell"}]}, "tools[0]"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (MESSAGES, {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        (MESSAGES, {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (MESSAGES, {"tools": [{"type": "browser_toolset_20260801"}]}, "tools[0]"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"messages": [{"role": "user", "content": "Lost."}]}, "messages"),
        (COMPLETIONS, {"system": "Rules."}, "system"),
        (COMPLETIONS, {"text": {"format": {"type": "json_object"}}}, "text.format"),
        (COMPLETIONS, {"prompt": [1, 384]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ""}, None),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"echo": True, "suffix": "end"}, "echo"),
        (MESSAGES, {"system": [{"type": "image", "source": {}}]}, "system[0]"),
        (MESSAGES, {"tool_choice": "auto"}, "tool_choice"),
        (RESPONSES, {"input": 7}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/tokenize", {"content": 7}, "content"),
        ("/detokenize", {"tokens": [384]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(replay, route, fields, param):
    error = refusal(replay.post(route, ask(route, stream=True) | fields))
    assert error["param"] == param and (param or "empty") in error["message"]


def test_options_at_their_neutral_values_are_no_reason_to_refuse(replay):
    assert replay.post(CHAT, ask(CHAT, n=1, typical_p=1, grammar="", functions=[], modalities=["text"])).status == 200
    assert replay.post(CHAT, ask(CHAT, top_n_sigma=-1, lora=[], options={})).status == 200


@pytest.mark.parametrize("route", ROUTES)
def test_a_system_prompt_and_a_format_are_honoured_under_any_apis_name(replay, route):
    assert all("Rules." in replay.prompt(route, ask(route, **{name: "Rules."})) for name in ("system", "instructions"))
    replay.says("</think>{}")
    wanted = {"type": "json_schema", "schema": {"type": "object"}}
    for fields in {"response_format": wanted}, {"text": {"format": wanted}}, {"output_config": {"format": wanted}}:
        assert replay.job(route, ask(route, reasoning_effort="low") | fields)["grammar"]["is_promised"]


@pytest.mark.parametrize("family", ["llama", "qwen4_exp"])
def test_in_messages_a_cap_of_0_only_fills_the_cache(serve, family):
    create = anthropic_sdk(serve(MODELS / family).url).messages.create
    body = ask(MESSAGES, "7" * 200, model="any")
    reply = create(**body, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(**body, max_tokens=1).usage.cache_read_input_tokens >= 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "object"),
        (b"[" * 100_000, "127 levels"),
        (b"[" + b"0," * 2**20, "1048576 values"),
    ],
    ids=["empty", "not UTF-8", "a list", "deep", "wide"],
)
def test_a_bad_body_is_explained(replay, body, cause):
    assert all(cause in refusal(replay.post(route, body))["message"] for route in ALL_ROUTES)


def test_values_in_past_arguments_count_together_with_the_requests_own(replay):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [0] * 400_000})}}
    messages = [{"role": "assistant", "tool_calls": [call] * 3}]
    assert "1048576 values" in refusal(replay.post(CHAT, {"messages": messages}))["message"]


def test_a_byte_order_mark_the_deepest_json_and_many_commas_are_accepted(replay):
    deep = json.loads("[" * 126 + "]" * 126)
    assert (
        replay.post(CHAT, json.dumps(ask(CHAT, unknown=deep, more='"' + "," * 2**21)).encode("utf-8-sig")).status == 200
    )


def test_overflow_in_each_clients_words(replay):
    def error(route):
        return refusal(replay.post(route, ask(route, "7" * 3000, stream=True)))

    assert {error(route)["code"] for route in ALL_ROUTES} == {"context_length_exceeded"}
    openai = "This model's maximum context length is 2048 tokens. However, your messages resulted in 3000 tokens."
    assert error(COMPLETIONS)["message"] == openai
    tokens = replay.post(f"{MESSAGES}/count_tokens", ask(MESSAGES, "7" * 3000)).json()["input_tokens"]
    assert error(MESSAGES)["message"] == f"prompt is too long: {tokens} tokens > 2048 maximum"
    assert replay.job(COMPLETIONS, {"prompt": [1] * 2047})["max_tokens"] == 1
    assert replay.post(COMPLETIONS, {"prompt": [1] * 2048}).status == 400


def test_a_prompt_far_past_the_context_is_weighed_and_not_tokenized(replay):
    for route in *ALL_ROUTES, f"{MESSAGES}/count_tokens":
        error = refusal(replay.post(route, ask(route, "7" * 8_000_000)))
        assert error["code"] == "context_length_exceeded" and " 20000" in error["message"]


def test_hanging_up_on_an_unstreamed_request_cancels_its_job(replay):
    replay.says("</think>Late.", hold_after=0)
    connection = http.client.HTTPConnection("127.0.0.1", replay.daemon.port)
    connection.request("POST", COMPLETIONS, json.dumps({"prompt": [9, 8, 7]}))
    wait_for(lambda: replay.daemon.status()["running"], "the job to start")
    connection.close()
    wait_for(lambda: "Cancel" in replay.daemon.received()[-1], "the job to be cancelled")


def test_a_stop_string_ends_the_job_and_is_named(replay):
    replay.daemon.script(tokens=replay.tokenize("one, two, three" * 9), hold_after=30)
    reply = replay.post(MESSAGES, ask(MESSAGES, stop_sequences=["one, twelve", "o, t"])).json()
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "one, tw",
        "stop_sequence",
        "o, t",
    )
    wait_for(lambda: "Cancel" in replay.daemon.received()[-1], "the job to be cancelled")


def test_completions_report_logprobs_usage_and_timings(replay):
    replay.says("a🦩")
    body = {"prompt": [[1, 2]], "logprobs": 1, "return_tokens_as_token_ids": True}
    whole = replay.post(COMPLETIONS, body).json()
    names = [f"token_id:{token}" for token in [*replay.tokenize("a🦩"), IM_END]]
    assert whole["choices"][0]["logprobs"] == {
        "tokens": names,
        "token_logprobs": [-0.5] * 6,
        "top_logprobs": [{name: -0.5} for name in names],
        "text_offset": [0, 1, 2, 2, 2, 2],
    }
    *chunks, last = replay.post(
        COMPLETIONS, body | {"stream": True, "stream_options": {"include_usage": True}}
    ).events()
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a", "🦩", ""]
    assert [name for chunk in chunks for name in chunk["choices"][0]["logprobs"]["tokens"]] == names
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert (last["timings"]["prompt_n"], last["timings"]["predicted_n"]) == (2, 6)
    assert replay.post(COMPLETIONS, {"prompt": "So: ", "echo": True}).json()["choices"][0]["text"] == "So: a🦩"


def test_chat_logprobs_carry_each_tokens_bytes(replay):
    replay.says("é")
    create = openai_sdk(replay.url).chat.completions.create
    [choice] = create(**ask(CHAT), model="any", logprobs=True, top_logprobs=1, reasoning_effort="none").choices
    assert [(entry.token, entry.bytes) for entry in choice.logprobs.content] == [
        ("bytes:\\xc3", [195]),
        ("bytes:\\xa9", [169]),
    ]


def test_streams_open_and_stay_alive_while_the_prompt_is_read(replay):
    replay.says("</think>Late.", hold_after=0)
    streams = {route: replay.post(route, ask(route, stream=True)) for route in ALL_ROUTES}
    messages, responses = streams[MESSAGES].events(), streams[RESPONSES].events()
    assert [next(messages)["type"] for _ in range(2)] == ["message_start", "ping"]
    assert [next(responses)["type"] for _ in range(3)] == ["response.created", *["response.in_progress"] * 2]
    for route in CHAT, COMPLETIONS:
        assert b": keep-alive\n" in streams[route].lines()
    replay.says("</think>Late.")
    assert list(messages)[-1]["type"] == "message_stop" and list(responses)[-1]["type"] == "response.completed"


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_a_failure_in_mid_answer_is_the_apis_own_error(replay, route):
    replay.daemon.script(tokens=[1, 2], job_error={"OutOfMemory": "no room"})
    assert replay.post(route, ask(route)).status == 503
    last = list(replay.post(route, ask(route, stream=True)).events())[-1]
    assert last.get("type") == {MESSAGES: "error", RESPONSES: "response.failed"}.get(route)
    error = last.get("response", last)["error"]
    assert error["message"] == "no room"
    words = {
        MESSAGES: {"type": "api_error", "code": "out_of_memory"},
        RESPONSES: {"code": "server_error", "cause": "out_of_memory"},
    }.get(route, {"type": "server_error", "code": "out_of_memory"})
    assert {key: error[key] for key in words} == words
    assert replay.post(route, ask(route)).json()["error"]["type"] == words.get("type", "server_error")


def test_discovery_routes(replay):
    name, get = replay.daemon.status()["model"], replay.daemon.get
    for sdk in openai_sdk(replay.url), anthropic_sdk(replay.url):
        assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("some/alias").id] == [name]
    [entry] = get("/models").json()["data"]
    assert (entry["status"], entry["meta"]) == ({"value": "loaded"}, {"n_ctx": 2048})
    props = get("/props").json()
    assert (props["is_sleeping"], props["default_generation_settings"]["n_ctx"]) == (False, 2048)

    replay.says("</think>Late.", hold_after=0)
    stream = replay.post(COMPLETIONS, {"prompt": [1, 2, 3], "stream": True})

    def busy():
        return [slot["n_prompt_tokens"] for slot in get("/slots").json() if slot["is_processing"]]

    wait_for(lambda: busy() == [3], "the job to have a slot")
    stream.close()
    wait_for(lambda: not busy(), "hanging up to free the slot")
