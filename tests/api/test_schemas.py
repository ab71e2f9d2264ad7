"""A model with random weights writes noise, so whatever is valid in its answers was made so by the grammar."""

import json
from random import Random

import jsonschema
import pytest
from harness import Daemon

from . import schemas
from .dialects import CHAT, ask
from .replay import XML_TEMPLATE, copy_model

# Each holds what tells the daemon its call syntax.
TEMPLATES = {
    "xml": XML_TEMPLATE.read_text(),
    "hermes": '<tool_call>"arguments"{{ messages[-1].content }}',
    "granite": "<|tool_call|>{{ messages[-1].content }}",
    "gemma": XML_TEMPLATE.with_stem("gemma").read_text(),
    "glm": XML_TEMPLATE.with_stem("glm").read_text(),
    "python": "<|tool_list_start|>{{ messages[-1].content }}",
    "llama3": '<|start_header_id|>"parameters"{{ messages[-1].content }}',
}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def string(**limits):
    return {"type": "string", **limits}


FLAG = {"type": "boolean"}
SCHEMAS = {
    "lengths": closed(a=string(minLength=2, maxLength=5), b=string(maxLength=4, pattern=r"\S")),
    "patterns": closed(a=string(pattern="^ab$|^/c$"), b=string(pattern=r"^a\$", maxLength=4)),
    "formats": closed(a=string(format="date"), b=string(format="uuid")),
    "numbers": closed(a={"type": "integer", "minimum": 3, "maximum": 4}, b={"enum": [0.5, None]}),
    "odd names": closed(**{'é "🦩"': {"enum": ['日"\\\n', ""]}}),
    "references": closed(a=string(**{"$ref": "#/$defs/word"}), b=closed(x=FLAG), c={"$ref": "#/properties/b"})
    | {"$defs": {"word": {"enum": ["p", "q"]}}},
    "recursion": closed(a=FLAG, b={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "choice": {"oneOf": [closed(kind={"const": "a"}, x=FLAG), closed(kind={"const": "b"}, y={"type": "null"})]},
    "both": {"allOf": [closed(a=FLAG, b=FLAG), {"properties": {"b": {"const": True}}}]},
    "listed values under limits": closed(a={"enum": ["x", "yy", "z"], "maxLength": 1, "not": {"const": "z"}}),
    "nothing": closed(),
    "a bound that cannot be enforced": closed(a={"enum": [1], "maximum": 1.7e308}, b=string(maxLength=3)),
}


@pytest.fixture(scope="module", params=TEMPLATES)
def noise(request, tmp_path_factory):
    model = copy_model(tmp_path_factory.mktemp("noise"))
    (model / "chat_template.jinja").write_text(TEMPLATES[request.param])
    with Daemon(model) as daemon:
        yield daemon.ready()
        assert "without its schema" not in daemon.log()


def answers(daemon, **options):
    for seed in range(4):
        reply = daemon.post(CHAT, ask(CHAT, seed=seed, temperature=2, reasoning_effort="none", **options))
        assert reply.status == 200, reply.text
        yield reply.json()["choices"][0]


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", SCHEMAS)
def test_forced_calls_and_formatted_answers_are_valid(noise, name):
    schema = SCHEMAS[name]
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for choice in answers(noise, tools=tools, tool_choice="required", parallel_tool_calls=False):
        [call] = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        validate(call["function"]["arguments"], schema)
    for choice in answers(noise, response_format={"type": "json_schema", "json_schema": {"schema": schema}}):
        validate(choice["message"]["content"], schema)


def test_a_very_wide_and_a_very_deep_schema_are_enforced(noise):
    wide = {
        "properties": {f"p{number}": FLAG for number in range(600)},
        "type": "object",
        "additionalProperties": False,
    }
    deep = FLAG
    for _ in range(60):
        deep = closed(a=deep)
    for schema in wide, deep:
        for choice in answers(noise, response_format={"type": "json_object", "schema": schema}, max_tokens=30):
            assert choice["message"]["content"].startswith("{")


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.full)])
def test_the_grammar_alone_keeps_answers_within_generated_schemas(serve, model, seeds):
    daemon = serve(model)
    finished = 0
    for seed in seeds:
        schema = schemas.small(Random(seed), enforceable=True)
        wanted = {"type": "json_schema", "schema": schema}
        reply = daemon.post(CHAT, ask(CHAT, seed=seed, max_tokens=200, response_format=wanted))
        assert reply.status == 200 or "allows no value" in reply.text, (schema, reply.text)
        if reply.status == 200 and (choice := reply.json()["choices"][0])["finish_reason"] == "stop":
            validate(choice["message"]["content"], schema)
            finished += 1
    assert finished > len(seeds) / 3


def without_schemas(model, syntax):
    """The prompt has only the tools' names, so the context does not bound their schemas."""
    tags = "<function=<parameter=" if syntax == "xml" else '<tool_call>"arguments"'
    names = "{{ (tools or []) | map(attribute='function.name') | join }}"
    source = TEMPLATES[syntax] if syntax == "gemma" else tags + names + "{{ messages[-1].content }}"
    (model / "chat_template.jinja").write_text(source)
    return model


@pytest.mark.parametrize("syntax", ["xml", "hermes", "gemma"])
@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.full)])
def test_no_generated_schema_takes_the_servers_stack_memory_or_engine(serve, model, syntax, rounds):
    daemon = serve(without_schemas(model, syntax), "--hang-timeout", "20")
    for seed, leaf in enumerate(schemas.LEAVES * rounds, 1000 * rounds):
        schema = schemas.costly(Random(f"{syntax} {seed}"), leaf)
        for strict in False, True:
            tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]
            reply = daemon.post(CHAT, ask(CHAT, seed=seed, max_tokens=100, tools=tools, tool_choice="required"))
            assert reply.status == 200 or (strict and reply.status == 400), (seed, reply.text)
        assert daemon.peak_mib() < 512, seed
    assert len(daemon.starts()) == 1


def test_more_grammars_than_slots_are_all_served_though_some_clients_leave(serve, model, pool):
    daemon = serve(model, "--parallel", "1")

    def answer(number):
        wanted = {"type": "json_schema", "schema": {"const": number}}
        reply = daemon.post(CHAT, ask(CHAT, response_format=wanted, stream=number % 3 == 0))
        return reply.close() if number % 3 == 0 else reply.json()["choices"][0]["message"]["content"]

    assert list(pool.map(answer, range(30))) == [str(number) if number % 3 else None for number in range(30)]


@pytest.mark.parametrize("syntax", ["xml", "hermes", "gemma"])
def test_the_budget_holds_the_tools_that_the_manual_promises(serve, model, syntax):
    daemon = serve(without_schemas(model, syntax))
    properties = {f"parameter_{number}": string() for number in range(19)}
    schema = closed(**properties, count={"type": "integer", "minimum": 1})
    function = {"parameters": schema, "strict": True}
    tools = [{"type": "function", "function": {"name": f"t{number}", **function}} for number in range(300)]
    assert daemon.post(CHAT, ask(CHAT, max_tokens=30, tools=tools, tool_choice="required")).status == 200
