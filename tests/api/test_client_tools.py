"""Tools that a request names only by their type, and that the client runs."""

import json

import pytest

from .dialects import MESSAGES, RESPONSES, anthropic_sdk, ask, openai_sdk


def call(name, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command": "7", "restart": False}),
        ({"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}, {"view_range": [1, 9]}),
        ({"type": "memory_20250818", "name": "memory"}, {"command": "view", "path": "/memories"}),
        ({"type": "computer_20250124", "name": "computer", "display_width_px": 800}, {"coordinate": [1, 2]}),
    ],
)
def test_messages(replay, tool, arguments):
    replay.says(call(tool["name"], **arguments))
    create = anthropic_sdk(replay.url).messages.create
    [block] = create(**ask(MESSAGES), model="any", max_tokens=500, tools=[tool]).content
    assert (block.name, block.input) == (tool["name"], arguments)
    assert all(f'"{name}"' in replay.prompt() for name in [tool["name"], *arguments])


PATCH = {"type": "create_file", "path": "a", "diff": "+b"}
ENDED = [{"stdout": "Result.", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


@pytest.mark.parametrize(
    ("kind", "arguments", "field", "added", "output"),
    [
        ("shell", {"commands": ["ls"]}, "action", {}, ENDED),
        ("local_shell", {"command": ["ls"]}, "action", {"type": "exec", "env": {}}, "Result."),
        ("apply_patch", PATCH, "operation", {}, "Result."),
    ],
)
def test_responses_and_their_history(replay, kind, arguments, field, added, output):
    replay.says("</think>" + call(kind, **arguments))
    options = {"model": "any", "tools": [{"type": kind}], "tool_choice": "required"}
    *events, last = openai_sdk(replay.url).responses.create(input="Hi.", stream=True, **options)
    [item] = last.response.model_dump(exclude_unset=True)["output"]
    assert (item["type"], item[field]) == (f"{kind}_call", arguments | added)
    assert [event.type for event in events[2:]] == ["response.output_item.added", "response.output_item.done"]

    result = {"type": f"{kind}_call_output", "call_id": item["call_id"], "output": output}
    history = [{"role": "user", "content": "Hi."}, item, result]
    prompt = replay.prompt(RESPONSES, options | {"input": history, "tool_choice": {"type": kind}})
    assert call(kind, **arguments) in prompt and "Result." in prompt


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ({"type": "computer"}, {"actions": [{"type": "wait"}]}, {"actions": [{"type": "wait"}]}),
        ({"type": "tool_search", "execution": "client"}, {"query": "a"}, {"arguments": {"query": "a"}}),
    ],
)
def test_responses_other_calls(replay, tool, arguments, expected):
    replay.says("</think>" + call(tool["type"], **arguments))
    response = openai_sdk(replay.url).responses.create(input="Hi.", model="any", tools=[tool])
    [item] = response.model_dump(exclude_unset=True)["output"]
    assert item.items() >= (expected | {"type": f"{tool['type']}_call"}).items()


def test_a_shell_in_a_container_is_hosted(replay):
    tools = [{"type": "shell", "environment": {"type": "container_auto"}}]
    assert replay.prompt(RESPONSES, ask(RESPONSES, tools=tools)) == replay.prompt(RESPONSES, ask(RESPONSES))
