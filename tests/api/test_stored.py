"""Responses that are stored and gone on from, counted, and cut to fit."""

import os
from itertools import pairwise

import pytest

from .dialects import RESPONSES, openai_sdk
from .replay import XML_TEMPLATE, Replay
from .test_requests import refusal

TOOLS = [{"type": "function", "name": "read", "parameters": {"type": "object"}}]
CALL = "Hm.\n</think>\n\nOn it.\n\n<tool_call>\n<function=read>\n</function>\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_references_stand_for_the_whole_history(replay, stream):
    replay.says(CALL)
    question = {"role": "user", "content": "Read."}
    reply = replay.post(RESPONSES, {"input": [question], "tools": TOOLS, "instructions": "Once.", "stream": stream})
    first = list(reply.events())[-1]["response"] if stream else reply.json()
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Done."}

    def prompt(items, **more):
        return replay.prompt(RESPONSES, {"input": [*items, result], "tools": TOOLS, **more})

    whole = prompt([question, *first["output"]])
    assert CALL in whole and "Once." not in whole
    assert prompt([], previous_response_id=first["id"]) == whole
    assert prompt([question, *({"type": "item_reference", "id": item["id"]} for item in first["output"])]) == whole


def test_the_start_of_a_failed_answer_stays_a_turn_of_its_own(replay):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [{"role": "user", "content": "Hi."}, thought]
    again = replay.prompt(RESPONSES, {"input": items})
    items += [thought, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Go on."}]
    assert replay.prompt(RESPONSES, {"input": items}).startswith(again)


def test_a_response_is_there_until_it_is_deleted_unless_it_was_not_to_be_stored(replay):
    responses = openai_sdk(replay.url).responses
    kept, unkept = (responses.create(model="any", input="Hi.", store=store) for store in (True, False))
    assert responses.retrieve(kept.id).output == kept.output
    responses.delete(kept.id)
    for gone in kept.id, unkept.id:
        assert [replay.daemon.request(method, f"{RESPONSES}/{gone}").status for method in ("GET", "DELETE")] == [
            404
        ] * 2
        error = refusal(replay.post(RESPONSES, {"input": "More.", "previous_response_id": gone}))
        assert error["code"] == "previous_response_not_found"


def test_only_the_key_that_stored_a_response_finds_it(serve, model):
    daemon = serve(model, "--api-key", "a,b", script={"tokens": [100]})
    stored = daemon.post(RESPONSES, {"input": "A secret."}, {"x-api-key": "a"}).json()
    attempts = [
        ("POST", RESPONSES, {"input": "More.", "previous_response_id": stored["id"]}),
        ("POST", RESPONSES, {"input": [{"id": stored["output"][0]["id"]}, {"role": "user", "content": "More."}]}),
        ("GET", f"{RESPONSES}/{stored['id']}", None),
        ("DELETE", f"{RESPONSES}/{stored['id']}", None),
    ]
    for key, statuses in ("b", [400, 400, 404, 404]), ("a", [200] * 4):
        assert [daemon.request(*attempt, {"x-api-key": key}).status for attempt in attempts] == statuses


def test_the_store_is_bounded_and_keeps_what_is_used(serve, model):
    daemon = serve(model, script={"tokens": []})

    def store():
        return daemon.post(RESPONSES, {"input": [{"role": "user", "content": "Hi.", "pad": "x" * (3 << 20)}]}).json()

    def status(response):
        return daemon.get(f"{RESPONSES}/{response['id']}").status

    used, unused = store(), store()
    for _ in range(100):
        store()
        assert status(used) == 200
    assert status(unused) == 404 and daemon.peak_mib() < 250


def test_input_tokens_are_those_of_the_prompt(replay):
    body = {"input": "Read.", "tools": TOOLS, "instructions": "Be brief."}
    counted = openai_sdk(replay.url).responses.input_tokens.count(model="any", **body)
    assert counted.input_tokens == len(replay.job(RESPONSES, body)["prompt"])


def test_truncation_keeps_the_instructions_the_task_and_mostly_the_prefix(serve, model):
    replay = Replay(serve(model, "--chat-template", XML_TEMPLATE, script={"tokens": []}))
    body = {"instructions": "Be brief.", "tools": TOOLS, "input": [{"role": "user", "content": "The task."}]}
    prompts = []
    for step in range(120):
        body["input"].append({"type": "function_call", "call_id": str(step), "name": "read", "arguments": "{}"})
        body["input"].append({"type": "function_call_output", "call_id": str(step), "output": f"Step {step}." * 30})
        prompts.append(prompt := replay.prompt(RESPONSES, body | {"truncation": "auto"}))
        assert all(text in prompt for text in ("Be brief.", "The task.", f"Step {step}."))
        assert prompt.count("<function=read>") == prompt.count("<tool_response>")
    assert refusal(replay.post(RESPONSES, body))["code"] == "context_length_exceeded"
    cuts = sum(len(os.path.commonprefix(pair)) < len(pair[0]) / 2 for pair in pairwise(prompts))
    assert 0 < cuts < len(prompts) / 8
