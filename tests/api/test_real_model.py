"""The official SDKs against the real engine and a real model."""

import json

import pytest
from harness import Daemon, wait_for

from .dialects import CHAT, CLIENTS, COMPLETIONS, Chat, ask

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "parameters": CITY}
SLACK = 32
"""Tokens at the end of a shared prefix that may be computed again."""


@pytest.fixture(scope="module")
def granite():
    with Daemon("ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0", "--max-context", "4096") as daemon:
        yield daemon.ready(600)


def notes(topic, count):
    return " ".join(f"{topic} {number} holds box {number * 7}." for number in range(count))


@pytest.mark.parametrize("client_class", CLIENTS)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_two_turn_tool_loop(granite, client_class, stream):
    client = client_class(granite.url, stream, [WEATHER])
    client.say("What is the weather in Oslo?")
    first = client.answer(cap=60, force=True)
    assert (first.text, first.calls, first.end) == ("", [("get_weather", {"city": "Oslo"})], "calls")
    client.return_results('{"temperature": "23 degrees"}')
    second = client.answer(cap=30)
    assert "23" in second.text and not second.calls
    assert second.cached_tokens >= first.prompt_tokens - SLACK


def test_a_call_that_the_model_chooses_itself(granite):
    client = Chat(granite.url, True, [WEATHER | {"description": "Gets the current weather in a city."}])
    client.say("What is the weather in Oslo?")
    answer = client.answer(cap=60)
    assert (answer.text, answer.calls) == ("", [("get_weather", {"city": "Oslo"})])
    client.return_results("Rain.")
    client.say("And in Lima?")
    later = client.answer(cap=60)
    assert (later.text, later.calls) == ("", [("get_weather", {"city": "Lima"})])


@pytest.mark.parametrize("client_class", CLIENTS)
def test_structured_output(granite, client_class):
    client = client_class(granite.url, True)
    client.say("What is the capital of France?")
    answer = client.answer(cap=40, schema=CITY)
    assert (json.loads(answer.text), answer.end) == ({"city": "Paris"}, "stop")


def test_conversations_that_take_turns_keep_their_prefixes(granite):
    clients = [Chat(granite.url, False) for _ in range(6)]
    sizes = []
    for number, client in enumerate(clients):
        client.history.append({"role": "system", "content": notes("Shelf", 12)})
        client.say(f"{number}. {notes('Room', 6)}")
        answer = client.answer(cap=2)
        assert number == 0 or answer.cached_tokens > 100, "the shared system prompt was computed again"
        sizes.append(answer.prompt_tokens)
    for client, size in zip(clients, sizes, strict=True):
        client.say("And then?")
        assert client.answer(cap=1).cached_tokens >= size - SLACK


def test_a_stream_goes_on_beside_a_long_prompt_which_a_disconnect_cancels(granite):
    beside = granite.post(CHAT, ask(CHAT, stream=True, ignore_eos=True, max_tokens=3000))
    long = granite.post(COMPLETIONS, {"prompt": notes("Crate", 300), "max_tokens": 1, "stream": True})

    def decoded():
        return [slot["n_decoded"] for slot in granite.get("/slots").json() if slot["is_processing"]]

    wait_for(lambda: len(decoded()) == 2, "both jobs to start")
    before = decoded()[0]
    wait_for(lambda: decoded()[0] >= before + 3, "the stream to go on")
    assert decoded()[1:] == [0], "the stream waited for the whole prompt"
    long.close()
    beside.close()
    wait_for(lambda: not decoded(), "both jobs to end")
    assert [request["outcome"] for request in granite.requests()[:2]] == ["disconnected"] * 2
