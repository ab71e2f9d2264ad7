"""Messages' tools with `defer_loading`."""

from .dialects import MESSAGES, ask

SEARCH = {"name": "search", "input_schema": {"type": "object"}}
RARE = {"name": "rare", "description": "Seldom needed.", "input_schema": {"type": "object"}, "defer_loading": True}


def test_a_deferred_tool_joins_the_prompts_end_once_it_is_referred_to(replay):
    body = ask(MESSAGES, tools=[SEARCH, RARE])
    before = replay.prompt(MESSAGES, body)
    assert "rare" not in before
    found = [{"type": "tool_reference", "tool_name": "rare"}]
    body["messages"] += [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
    ]
    after = replay.prompt(MESSAGES, body)
    assert after.startswith(before.rpartition("<think>")[0]) and after.count("Seldom needed.") == 1
    replay.says("<tool_call>\n<function=rare>\n</function>\n</tool_call>")
    assert replay.post(MESSAGES, body).json()["content"][0]["name"] == "rare"
    assert "rare" in replay.job()["grammar"]["lark"]


def test_one_that_is_forced_or_that_nothing_could_find_is_listed(replay):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    for more in {"tools": [SEARCH, RARE], "tool_choice": {"type": "tool", "name": "rare"}}, {"tools": [hosted, RARE]}:
        assert "Seldom needed." in replay.prompt(MESSAGES, ask(MESSAGES, **more))
