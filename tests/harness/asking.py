"""The same small request in each of the three APIs."""

from __future__ import annotations

from typing import Any

from .daemon import Daemon, Reply, wait_for

CHAT, MESSAGES, RESPONSES = ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


def ask(daemon: Daemon, route: str = CHAT, tokens: int = 4, headers: Any = None, **more: Any) -> Reply:
    body: dict[str, Any] = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": tokens}
    if route == RESPONSES:
        body = {"input": "hi", "max_output_tokens": tokens}
    return daemon.post(route, {**body, "ignore_eos": True, **more}, headers)


def generating(daemon: Daemon, running: int = 1, queued: int = 0) -> None:
    """Waits until this many requests have had a token, and this many wait behind them."""

    def counts() -> tuple[int, int]:
        status = daemon.status()
        return sum(job["generated_tokens"] > 0 for job in status["running"]), status["queued"]

    wait_for(lambda: counts() == (running, queued), f"{running} running and {queued} waiting requests")


def failure(reply: Reply) -> dict[str, Any] | None:
    """The error that a reply is, or that its stream ends with. None only for a complete answer."""
    if not reply.headers["Content-Type"].startswith("text/event-stream"):
        error: dict[str, Any] | None = reply.json().get("error")
        assert (error is None) == (reply.status == 200), reply.text
        return error
    events = list(reply.events())
    for event in events:
        if error := event.get("error") or event.get("response", {}).get("error"):
            return dict(error)
    last = events[-1]
    endings = ("message_stop", "response.completed", "response.incomplete")
    assert last.get("type") in endings or last["choices"][0]["finish_reason"], f"the stream stopped at {last}"
    return None


def error_code(reply: Reply) -> str | None:
    error = failure(reply)
    return None if error is None else str(error.get("cause", error["code"]))
