"""Ollama's API through its Python package and LangChain, and llama-server's own routes."""

import base64
import json
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest
from harness import EMBEDDERS, MODELS, TINY, wait_for
from langchain_core.messages import ToolMessage
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from vision.pictures import mosaic, saved

from .test_replay import CHAT_TOOLS, TURN

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"is_wet": {"type": "boolean"}}, "additionalProperties": False}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_tool_loop_with_thinking_repeats_its_first_turn_exactly(replay, stream):
    client = ollama.Client(replay.url)
    replay.says(TURN)
    answer = client.chat("any", HI, tools=CHAT_TOOLS, think=True, stream=stream)
    pieces = list(answer) if stream else [answer]
    said = {key: "".join(piece.message.get(key) or "" for piece in pieces) for key in ("thinking", "content")}
    calls = [call for piece in pieces for call in piece.message.tool_calls or []]
    assert said == {"thinking": "Two 🦩 edits.", "content": "On it."}
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("edit", {"path": "7", "line": 7}),
        ("edit", {}),
    ]
    last, job, first_prompt = pieces[-1], replay.job(), replay.prompt()
    assert [piece.done for piece in pieces].index(True) == len(pieces) - 1 and last.done_reason == "stop"
    assert last.prompt_eval_count == len(job["prompt"]) and last.total_duration > last.eval_duration > 0

    results = [{"role": "tool", "tool_name": "edit", "content": text} for text in ("Done.", "No path.")]
    client.chat("any", [*HI, {"role": "assistant", "tool_calls": calls, **said}, *results], tools=CHAT_TOOLS)
    assert replay.prompt().startswith(f"{first_prompt}{TURN}<|im_end|>")
    assert replay.prompt().index("Done.") < replay.prompt().index("No path.")


def test_options_reach_the_sampler_and_unsupported_ones_are_refused(replay):
    client = ollama.Client(replay.url)
    replay.says("</think>One two. Three")
    options = {"temperature": 0.5, "top_k": 3, "seed": 9, "repeat_last_n": 8, "stop": ["."], "num_ctx": 4096}
    assert client.chat("any", HI, options=options | {"num_predict": -2}).message.content == "One two"
    sampling = replay.job()["sampling"]
    assert [sampling[key] for key in ("temperature", "top_k", "seed", "penalty_last_n")] == [0.5, 3, 9, 8]
    assert client.chat("any", HI, options={"num_predict": 3}).done_reason == "length"
    with pytest.raises(ollama.ResponseError, match="`options.mirostat` is not supported") as refusal:
        client.chat("any", HI, options={"mirostat": 2})
    assert refusal.value.status_code == 400


def test_generate_takes_a_system_prompt_or_a_raw_one(replay):
    client = ollama.Client(replay.url)
    replay.says("Fine.")
    assert client.generate("any", "Hi", system="Be brief.", think=False).response == "Fine."
    assert "system\nBe brief." in replay.prompt() and replay.prompt().endswith("</think>\n\n")
    assert "".join(piece.response for piece in client.generate("any", "Hi", raw=True, stream=True)) == "Fine."
    assert replay.prompt() == "Hi"
    with pytest.raises(ollama.ResponseError, match="/api/chat"):
        client.generate("any", "Hi", context=[1, 2])


def test_a_stream_is_lines_of_json_by_default_and_ends_with_its_error(replay):
    replay.says("</think>Fi", job_error="NotFinite")
    reply = replay.post("/api/chat", {"messages": HI})
    lines = [json.loads(line) for line in reply.lines()]
    assert reply.headers["Content-Type"] == "application/x-ndjson"
    assert lines[0]["message"]["content"] and lines[-1]["code"] == "not_finite" and "numbers" in lines[-1]["error"]


def test_a_format_holds_the_answer(serve):
    client = ollama.Client(serve(TINY).url)
    answer = client.chat("any", HI, format=SCHEMA | {"required": ["is_wet"]}, options={"seed": 1})
    assert json.loads(answer.message.content).keys() == {"is_wet"}
    assert client.generate("any", "Hi", format="json", options={"num_predict": 4}).response.lstrip().startswith("{")


def test_an_image_is_read_as_in_chat_completions(serve):
    daemon = serve(MODELS / "qwen3_5_moe", "--vision")
    image = saved(mosaic((64, 64)))
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
    expected = daemon.post("/v1/chat/completions", body).json()
    client, options = ollama.Client(daemon.url), {"temperature": 0, "num_predict": 8}
    answer = client.chat("any", [HI[0] | {"images": [image]}], options=options)
    assert answer.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert answer.message.content == expected["choices"][0]["message"]["content"]
    assert client.generate("any", "Hi", images=[image], options=options).response == answer.message.content
    assert "vision" in client.show("any").capabilities


@pytest.fixture
def desk(serve, tmp_path):
    models = {"talker": str(TINY), "embed": str(EMBEDDERS / "bert")}
    (tmp_path / "config.json").write_text(json.dumps({"models": models}))
    return serve(None, "--config", tmp_path / "config.json")


def test_models_are_listed_and_shown_without_a_load(desk):
    client = ollama.Client(desk.url)
    listed = {model.model: model for model in client.list().models}
    assert [(name, model.details.family) for name, model in listed.items()] == [("talker", "llama"), ("embed", "bert")]
    assert listed["talker"].size == pytest.approx(TINY.stat().st_size, rel=0.05) and listed["talker"].digest
    assert client.show("talker:latest").capabilities == ["completion", "tools"]
    shown = client.show("embed")
    assert shown.capabilities == ["embedding"] and shown.modelinfo["bert.context_length"] == 96
    assert not client.ps().models and not desk.starts() and desk.get("/api/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="this server has talker, embed") as refusal:
        client.chat("llama3", HI)
    assert refusal.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="strata pull"):
        client.pull("llama3")


def test_keep_alive_loads_holds_and_unloads(desk):
    client = ollama.Client(desk.url)

    def seconds_left():
        return {model.model: (model.expires_at - datetime.now(UTC)).total_seconds() for model in client.ps().models}

    assert client.generate("talker", keep_alive="1h").done_reason == "load"
    wait_for(lambda: 3000 < seconds_left()["talker"] <= 3600, "an hour to be left")
    client.chat("talker", HI, options={"num_predict": 2}, keep_alive=-1)
    wait_for(lambda: seconds_left()["talker"] > 1e9, "no end to be set")
    assert client.chat("talker", keep_alive=0).done_reason == "unload" and not seconds_left()

    assert client.chat("talker", HI, options={"num_predict": 50}, keep_alive=0).done
    assert client.embed("embed", "fog", keep_alive=0.2).embeddings
    wait_for(lambda: not seconds_left(), "both to be unloaded")
    assert len(desk.starts()) == 3


def test_langchain_stores_and_finds_texts(desk):
    embeddings = OllamaEmbeddings(model="embed", base_url=desk.url)
    texts = ["the kettle boils", "fog at the pier", "the first ferry"]
    store = InMemoryVectorStore.from_texts(texts, embeddings)
    assert [store.similarity_search(text, k=1)[0].page_content for text in texts] == texts
    expected = desk.post("/v1/embeddings", {"model": "embed", "input": texts[0]}).json()["data"][0]["embedding"]
    np.testing.assert_array_equal(embeddings.embed_query(texts[0]), expected)


def test_langchain_calls_tools_and_streams(replay):
    chat = ChatOllama(model="any", base_url=replay.url, reasoning=True).bind_tools(CHAT_TOOLS)
    replay.says(TURN)
    first = chat.invoke("Fix it.")
    assert [call["args"] for call in first.tool_calls] == [{"path": "7", "line": 7}, {}]
    assert first.additional_kwargs["reasoning_content"] == "Two 🦩 edits."
    replay.says("</think>Fixed.")
    results = [ToolMessage(f"Result {number}", tool_call_id=call["id"]) for number, call in enumerate(first.tool_calls)]
    assert "".join(piece.content for piece in chat.stream(["Fix it.", first, *results])) == "Fixed."
    assert "Result 1" in replay.prompt()
    assert OllamaLLM(model="any", base_url=replay.url).invoke("Hi") == "Fixed."


def test_llama_servers_routes(replay):
    replay.says("Fine.")
    rendered = replay.post("/apply-template", {"messages": HI, "tools": CHAT_TOOLS}).json()["prompt"]
    assert rendered == replay.prompt("/chat/completions", {"messages": HI, "tools": CHAT_TOOLS})
    whole = replay.post("/completion", {"prompt": rendered}).json()
    assert (whole["content"], whole["stop_type"], replay.prompt()) == ("Fine.", "eos", rendered)
    events = list(replay.post("/completion", {"prompt": [1, 2], "n_predict": 2, "stream": True}).events())
    assert [event["stop"] for event in events] == [False, False, True] and events[-1]["stop_type"] == "limit"
    assert replay.post("/completions", {"prompt": "Hi"}).json()["choices"][0]["text"] == "Fine."
    assert replay.post("/responses", {"input": "Hi"}).json()["object"] == "response"
