"""An agent resends its history for ever, so only the newest message may be refused for what it holds."""

import pytest

from .dialects import CHAT, MESSAGES, RESPONSES
from .test_requests import refusal

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


def source(media_type, data):
    return {"source": {"type": "base64", "media_type": media_type, "data": data}}


PARTS = [
    (MESSAGES, {"type": "document", **source("application/pdf", "JVBERg==")}, "a document"),
    (MESSAGES, {"type": "image", **source("image/png", PIXEL)}, "an image"),
    (MESSAGES, {"type": "image", **source("image/png", "not base64!")}, "an image"),
    (CHAT, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}, "an image"),
    (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "a recording"),
    (CHAT, {"type": "file", "file": {"file_id": "file-1"}}, "a document"),
    (RESPONSES, {"type": "input_image", "file_id": "file-1"}, "an image"),
    (RESPONSES, {"type": "input_file", "file_data": "JVBERg=="}, "a document"),
]


def request(route, *messages):
    return {"input" if route == RESPONSES else "messages": list(messages)}


def user(content):
    return {"role": "user", "content": content}


def tool_round(route, content):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": content}]
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
        return [call, user([{"type": "tool_result", "tool_use_id": "1", "content": content}])]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": content}]


@pytest.mark.parametrize(("route", "part", "what"), PARTS)
def test_a_part_is_a_note_anywhere_but_in_the_newest_message(replay, route, part, what):
    content = [{"type": "text", "text": "Before"}, part, {"type": "text", "text": "After"}]
    noted = f"Before\n[Left out: {what}, which this model cannot read.]\nAfter"
    answer = {"role": "assistant", "content": "Fine."}
    assert noted in replay.prompt(route, request(route, user("Read."), *tool_round(route, content)))
    assert noted in replay.prompt(route, request(route, user(content), answer, user("Go on.")))
    assert noted in replay.prompt(route, request(route, user("Draw."), answer | {"content": content}, user("Go on.")))
    error = refusal(replay.post(route, request(route, user("Hi."), answer, user(content))))
    assert "[2].content[1]" in error["param"]


def test_a_pdf_beside_a_tools_result_is_the_tools(replay):
    call, result = tool_round(MESSAGES, "Read one page.")
    result["content"].append(PARTS[0][1])
    assert "[Left out: a document" in replay.prompt(MESSAGES, request(MESSAGES, user("Read."), call, result))


@pytest.mark.parametrize(
    "item",
    [
        {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Count sheep."}]},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Count sheep."}]},
        {"type": "file_search_call", "results": [{"text": "Count sheep."}]},
        {"type": "not_yet_invented", "text": "Count sheep."},
    ],
)
def test_no_item_with_text_is_dropped(replay, item):
    assert "user\nCount sheep.<|im_end|>" in replay.prompt(RESPONSES, {"input": [item]})
