"""A complete answer never breaks a schema that was promised. The scripted engine ignores grammars, so only the check
of the finished answer stands between it and the client."""

import json
from random import Random

import jsonschema
import pytest

from . import schemas
from .dialects import CHAT, MESSAGES, RESPONSES, ROUTES, ask
from .test_client_tools import call

UNIQUE = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
TOOLS = {
    CHAT: {"type": "function", "function": {"name": "f", "parameters": UNIQUE, "strict": True}},
    MESSAGES: {"name": "f", "input_schema": UNIQUE, "strict": True},
    RESPONSES: {"type": "function", "name": "f", "parameters": UNIQUE, "strict": True},
}


def formatted(replay, schema, text, route=CHAT, **more):
    replay.says(text)
    wanted = {"type": "json_schema", "schema": schema}
    return replay.post(route, ask(route, response_format=wanted, reasoning_effort="none", **more))


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 3000), marks=pytest.mark.full)])
def test_the_check_agrees_with_the_jsonschema_package(replay, seeds):
    verdicts = []
    for seed in seeds:
        random = Random(seed)
        schema = schemas.small(random)
        reference = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        values = [schemas.value(random) for _ in range(30)]
        for is_valid, value in {reference.is_valid(value): value for value in values}.items():
            reply = formatted(replay, schema, json.dumps(value))
            assert reply.status == (200 if is_valid else 400), (schema, value, reply.text)
            verdicts.append(is_valid)
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.7


@pytest.mark.parametrize(
    ("schema", "text", "cause"),
    [
        (UNIQUE, '{"tags": [1, 1.0]}', "`uniqueItems` at /tags"),
        ({"not": {"const": 7}}, "7", "`not`"),
        ({"anyOf": [{"type": "null"}, {"minProperties": 2}]}, "{}", "`minProperties` (within `anyOf`)"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 9}]}, "5", "`oneOf`"),
        ({"format": "email"}, '"nobody"', "`format`"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1", "`exclusiveMinimum`"),
        ({"items": [{"type": "null"}], "additionalItems": False}, "[null, 1]", "`items` at /1"),
        ({"items": {"$ref": "#/$defs/a%20b"}, "$defs": {"a b": {"maximum": 1}}}, "[1e999]", "`maximum` at /0"),
        ({"items": {"$ref": "#it"}, "$defs": {"a": {"$anchor": "it", "type": "null"}}}, "[1]", "`type` at /0"),
        ({"allOf": [{"$ref": "#"}]}, "1", "levels deep"),
        ({"type": "array", "anyOf": [{"items": {"$ref": "#"}}] * 2}, "[" * 99 + "1" + "]" * 99, "5 s of work"),
    ],
)
def test_a_broken_promise_names_its_keyword(replay, schema, text, cause):
    error = formatted(replay, schema, text).json()["error"]
    assert error["code"] == "schema_violation" and cause in error["message"]


def test_what_follows_its_schema_in_an_unusual_way_passes(replay):
    for schema, text in [
        ({"type": "number", "multipleOf": 0.1}, "0.3"),
        ({"type": "number"}, "-1e999"),
        ({"pattern": r"^[\w-.]+\/\d{1,3}$", "format": "no-such", "maximum": None}, '"a-b.c/12"'),
        ({"pattern": r"^\p{L}{1,255}$"}, '"é"'),
        ({"format": "uri"}, '"https://example.com/a?b#c"'),
    ]:
        assert formatted(replay, schema, text).status == 200, schema


def test_an_answer_is_checked_when_a_stop_string_ends_it_and_not_when_the_cap_does(replay):
    assert "not whole JSON" in formatted(replay, UNIQUE, '{"tags": []}', stop="]").text
    assert formatted(replay, UNIQUE, '{"tags": []}', max_tokens=3).json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("route", ROUTES)
def test_a_strict_call_that_breaks_its_schema_never_ends_in_a_stream(replay, route):
    body = ask(route, tools=[TOOLS[route]], reasoning_effort="none")
    replay.says(call("f", tags=[1, 2]))
    assert replay.post(route, body).status == 200
    replay.says(call("f", tags=[1, 1]))
    assert "call of `f` breaks its schema's `uniqueItems`" in replay.post(route, body).json()["error"]["message"]
    stream = replay.post(route, body | {"stream": True}).text
    assert "schema_violation" in stream.split("data: ")[-1]
    assert not any(end in stream for end in ("content_block_stop", ".done", '"finish_reason":"'))
    loose = json.loads(json.dumps(body).replace('"strict": true', '"strict": false'))
    assert replay.post(route, loose).status == 200


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"$ref": "#/$defs/gone"}}, "#/$defs/gone"),
        ({"type": "str"}, "`type`"),
        ({"pattern": "("}, "`pattern`"),
        ({"allOf": [{"type": "string"}, {"type": "null"}]}, "no value"),
    ],
)
def test_a_promise_that_cannot_be_kept_is_refused_before_any_work(replay, schema, cause):
    jobs = len(replay.daemon.jobs())
    reply = formatted(replay, schema, "1", stream=True)
    assert reply.status == 400 and cause in reply.json()["error"]["message"] and len(replay.daemon.jobs()) == jobs
