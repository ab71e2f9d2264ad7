"""One conversation in each chat API, through its official SDK, with the answers in a common form."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai

Json = dict[str, Any]

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
ROUTES = [CHAT, MESSAGES, RESPONSES]


def ask(route: str, text: str = "Hi.", **more: Any) -> Json:
    """The least request that a route takes."""
    key = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(route)
    return ({key: text} if key else {"messages": [{"role": "user", "content": text}]}) | more


def sdk_options(sdk: Any, url: str) -> Json:
    strict = {"_strict_response_validation": True, "max_retries": 0}
    return {"base_url": url, "api_key": "unused", "http_client": sdk.DefaultHttpxClient(trust_env=False), **strict}


def openai_sdk(url: str) -> Any:
    return openai.OpenAI(**sdk_options(openai, f"{url}/v1"))


def anthropic_sdk(url: str) -> Any:
    return anthropic.Anthropic(**sdk_options(anthropic, url))


@dataclass
class Answer:
    reasoning: str
    text: str
    calls: list[tuple[str, Any]]
    end: str
    """stop, calls or length"""
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)


def parsed(arguments: str) -> Any:
    """None for arguments that were cut off."""
    try:
        return json.loads(arguments)
    except ValueError:
        return None


@dataclass
class Client:
    """Keeps the history as an agent does: it sends back what it got, as it got it."""

    url: str
    stream: bool
    tools: list[Json] = field(default_factory=list)
    history: list[Any] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        self.history.append({"role": "user", "content": text})

    def return_results(self, *results: str) -> None:
        self.history += [self.result(call_id, text) for call_id, text in zip(self.call_ids, results, strict=True)]

    def result(self, call_id: str, text: str) -> Json:
        raise NotImplementedError

    def answer(self, cap: int = 2000, force: bool = False, schema: Json | None = None) -> Answer:
        """With `force`, the answer is one call."""
        raise NotImplementedError


class Chat(Client):
    def result(self, call_id: str, text: str) -> Json:
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def answer(self, cap: int = 2000, force: bool = False, schema: Json | None = None) -> Answer:
        request: Json = {"model": "any", "messages": self.history, "max_completion_tokens": cap, "temperature": 0}
        request["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        if force:
            request |= {"tool_choice": "required", "parallel_tool_calls": False}
        if schema:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        create = openai_sdk(self.url).chat.completions.create
        reply: Any
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(**request, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = create(**request)
        [choice] = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message.to_dict())
        self.call_ids = [call.id for call in calls]
        return Answer(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, parsed(call.function.arguments)) for call in calls],
            {"stop": "stop", "tool_calls": "calls", "length": "length"}[choice.finish_reason],
            reply.usage.prompt_tokens,
            reply.usage.prompt_tokens_details.cached_tokens,
        )


class Responses(Client):
    def result(self, call_id: str, text: str) -> Json:
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def answer(self, cap: int = 2000, force: bool = False, schema: Json | None = None) -> Answer:
        request: Json = {"model": "any", "input": self.history, "max_output_tokens": cap, "temperature": 0}
        request["tools"] = [{"type": "function", **tool} for tool in self.tools]
        if force:
            request |= {"tool_choice": "required", "parallel_tool_calls": False}
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "it", "schema": schema}}
        responses = openai_sdk(self.url).responses
        if self.stream:
            with responses.stream(**request) as stream:
                events = list(stream)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in reply.output]
        else:
            reply = responses.create(**request)
        self.history += [item.to_dict() for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        return Answer(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.name, parsed(call.arguments)) for call in calls],
            {"incomplete": "length", "completed": "calls" if calls else "stop"}[reply.status],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )


class Messages(Client):
    def result(self, call_id: str, text: str) -> Json:
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}

    def answer(self, cap: int = 2000, force: bool = False, schema: Json | None = None) -> Answer:
        request: Json = {"model": "any", "messages": self.history, "max_tokens": cap, "thinking": {"type": "adaptive"}}
        request["extra_body"] = {"temperature": 0}
        request["tools"] = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in self.tools]
        if force:
            request["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        messages = anthropic_sdk(self.url).messages
        if self.stream:
            with messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = messages.create(**request)
        self.history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        assert all(block.signature for block in reply.content if block.type == "thinking")
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "tool_use": "calls", "max_tokens": "length"}[reply.stop_reason],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.cache_creation_input_tokens,
            reply.usage.cache_read_input_tokens,
        )


CLIENTS = [Chat, Responses, Messages]
