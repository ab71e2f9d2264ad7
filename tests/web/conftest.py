from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from api.replay import XML_TEMPLATE, Replay, copy_model
from harness import Daemon
from playwright.sync_api import Browser, BrowserContext, Page, expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def visit(browser: Browser) -> Iterator[Callable[..., Page]]:
    """Opens a daemon's page, which must throw nothing, break no policy and ask no other server."""
    contexts: list[BrowserContext] = []
    faults: list[str] = []

    def open_page(daemon: Daemon, view: str = "", script: str = "", **options: Any) -> Page:
        def check(is_fault: bool, text: str) -> None:
            faults.extend([text] * is_fault)

        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        context.add_init_script(script or ";")
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("console", lambda message: check("Content Security Policy" in message.text, message.text))
        context.on("request", lambda request: check(daemon.url not in request.url, request.url))
        page = context.new_page()
        page.goto(f"{daemon.url}/{view}")
        return page

    yield open_page
    for context in contexts:
        for page in context.pages:
            page.unroute_all(behavior="ignoreErrors")
        context.close()
    assert faults == []


@pytest.fixture
def replay(serve: Callable[..., Daemon], tmp_path: Path) -> Replay:
    return Replay(serve(copy_model(tmp_path), "--chat-template", XML_TEMPLATE, script={}))
