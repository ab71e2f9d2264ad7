"""Chat templates: Python's Jinja as the reference, and templates that cannot say everything."""

import json
from datetime import datetime

import jinja2.sandbox
import pytest
from huggingface_hub import hf_hub_download

from .dialects import CHAT, COMPLETIONS, ask
from .replay import XML_TEMPLATE, Replay, edit_json

SCHEMA = {
    "type": "object",
    "properties": {"z": {"minimum": 1e-5, "maximum": 1e22}, "é<&'": {"enum": [None, 1.0, [], {}]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "It's <b>", "parameters": SCHEMA}}]
CALLS = [
    {"id": city, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in "AB"
]
PLAIN = [{"role": role, "content": f"{role} 🦩\n"} for role in ("user", "assistant", "user")]
TOOL_ROUND = [
    {"role": "system", "content": "Rules."},
    {"role": "user", "content": "Ask."},
    {"role": "assistant", "content": "Looking.", "tool_calls": CALLS},
    {"role": "tool", "content": "Rain.", "tool_call_id": "A"},
    {"role": "tool", "content": "Sun.", "tool_call_id": "B"},
]

PYTHON_HABITS = """\
{% for m in messages[::-1] if m.role != 'system' %}
    {% generation %}{{ m.content.strip().rsplit(' ', 1)[0] }}{% endgeneration %}
  {% if loop.index == 3 %}{% break %}{% endif %}
{% endfor %}
<tool_call>"arguments" {{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}
{{ tools | tojson(separators=(',', ':')) }} {{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}
{{ eos_token }} {{ none }} {{ [1, 'a', true] }} {{ strftime_now('%Y') }} {{ (extra or {}).key }} {{ 0.00001 | string }}
"""


def as_transformers(source, **variables):
    """Jinja with the settings of transformers' `render_jinja_template`."""
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    jinja.globals["strftime_now"] = datetime.now().strftime
    template = jinja.from_string(source.replace("generation %}", "with %}"))
    return template.render(add_generation_prompt=True, eos_token="<|im_end|>", **variables)


def published(repository):
    with open(hf_hub_download(repository, "tokenizer_config.json")) as config:
        return json.load(config)["chat_template"]


@pytest.mark.parametrize(
    ("source", "messages", "tools"),
    [
        (lambda: PYTHON_HABITS, PLAIN + PLAIN[1:], TOOLS),
        (XML_TEMPLATE.read_text, TOOL_ROUND, TOOLS),
        (lambda: published("ibm-granite/granite-3.1-1b-a400m-instruct"), PLAIN, TOOLS),
        (lambda: published("HuggingFaceTB/SmolLM2-135M-Instruct"), PLAIN, None),
    ],
    ids=["python", "xml", "granite", "smollm"],
)
def test_templates_render_as_in_transformers(with_template, source, messages, tools):
    extra = {"extra": {"key": "value"}}
    prompt = with_template(source()).prompt(CHAT, {"messages": messages, "tools": tools, "chat_template_kwargs": extra})
    assert prompt == as_transformers(source(), messages=messages, tools=tools, **extra)


ALTERNATING = """\
{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
[{{ m.role }}] {{ m.content }}
{% endfor %}
"""


def test_what_a_template_refuses_is_said_in_plain_messages(with_template):
    replay = with_template(ALTERNATING)
    prompt = replay.prompt(CHAT, {"messages": TOOL_ROUND, "tools": TOOLS})
    first, said, results = prompt.replace("[assistant]", "[user]").split("[user] ")[1:]
    assert (
        first.startswith("Rules.\n\nYou can call these tools:\n") and '"name": "weather"' in first and "Ask." in first
    )
    assert said.startswith('Looking.\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "A"}}\n</tool_call>\n<')
    assert results == "<tool_response>\nRain.\n</tool_response>\n\n<tool_response>\nSun.\n</tool_response>\n"

    replay.says('<tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    assert replay.post(CHAT, ask(CHAT, tools=TOOLS)).json()["choices"][0]["finish_reason"] == "tool_calls"


def test_results_reach_a_template_that_shows_them_only_beside_its_own_calls(with_template):
    replay = with_template(
        "{% for m in messages if m.role != 'tool' or messages[1].tool_calls %}{{ m.content }}{% endfor %}"
    )
    assert "Rain." in replay.prompt(CHAT, {"messages": TOOL_ROUND[1:]})


def test_calls_that_granites_template_ignores_reach_the_prompt(with_template):
    replay = with_template(published("ibm-granite/granite-3.1-1b-a400m-instruct"))
    calls = json.dumps([call["function"] for call in CALLS])
    assert f"Looking.\n\n<tool_call>{calls}<|end_of_text|>" in replay.prompt(
        CHAT, {"messages": TOOL_ROUND, "tools": TOOLS}
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('not today') }}", "not today"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{% if %}", "--chat-template"),
    ],
)
def test_a_faulty_template_is_named_and_raw_prompts_still_work(with_template, source, cause):
    replay = with_template(source)
    reply = replay.post(CHAT, ask(CHAT))
    assert reply.status == 400 and cause in reply.json()["error"]["message"]
    assert replay.post(COMPLETIONS, ask(COMPLETIONS)).status == 200


def test_a_template_that_loses_the_users_text_is_refused(with_template, launch, model, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}")
    daemon = launch(model, "--chat-template", file)
    assert daemon.exits() == 1 and "never prints a user's message" in daemon.log()
    assert "leaves out what the user says" in with_template(file.read_text()).post(CHAT, ask(CHAT)).text
    forgetful = with_template("{{ messages[-1].content }}")
    assert forgetful.prompt(CHAT, ask(CHAT)) == "Hi."
    assert "leaves out what the user says" in forgetful.post(CHAT, {"messages": PLAIN}).text


LOOKS_BACK = """\
{% set text = namespace(all='') %}
{% for m in messages %}
    {% set earlier = namespace(calls=0) %}
    {% for other in messages[:loop.index0] if other.tool_calls %}{% set earlier.calls = earlier.calls + 1 %}{% endfor %}
    {% set text.all = text.all ~ m.role[0] ~ earlier.calls ~ m.content %}
    {% for call in m.tool_calls %}{% set text.all = text.all ~ call.function.name %}{% endfor %}
{% endfor %}
{{ text.all }}<tool_call>"arguments"
"""


def test_a_long_history_renders_in_a_template_that_goes_over_it_for_each_message(with_template, model):
    edit_json(model / "config.json", lambda config: config.update(max_position_embeddings=150_000))
    messages = TOOL_ROUND[1:] * 500
    assert with_template(LOOKS_BACK).prompt(CHAT, {"messages": messages}) == as_transformers(
        LOOKS_BACK, messages=messages
    )


def test_a_model_without_a_template_serves_raw_prompts(serve, model):
    edit_json(model / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    daemon = serve(model, script={"tokens": []})
    assert "no chat template" in daemon.post(CHAT, ask(CHAT)).json()["error"]["message"]
    assert daemon.post(COMPLETIONS, ask(COMPLETIONS)).status == 200


def test_a_template_file_from_a_windows_editor_and_a_broken_one(launch, model, tmp_path):
    (file := tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}\r\n")
    assert (
        Replay(launch(model, "--chat-template", file, script={"tokens": []}).ready()).prompt(CHAT, ask(CHAT))
        == "Q:\nHi."
    )
    file.write_text("{% if %}")
    daemon = launch(model, "--chat-template", file)
    assert daemon.exits() == 1 and "not valid Jinja" in daemon.log()


def test_a_second_template_for_tools_is_used_with_them(serve, model):
    sources = {
        "default": "plain {{ messages | map(attribute='content') | join }}\n",
        "tool_use": XML_TEMPLATE.read_text(),
    }
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    edit_json(model / "tokenizer_config.json", lambda config: config.update(chat_template=listed))
    replay = Replay(serve(model, script={"tokens": []}))
    assert replay.prompt(CHAT, ask(CHAT)) == "plain Hi."
    expected = as_transformers(sources["tool_use"], messages=TOOL_ROUND, tools=TOOLS)
    assert replay.prompt(CHAT, {"messages": TOOL_ROUND, "tools": TOOLS}) == expected
