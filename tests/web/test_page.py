"""The page at /, in Chromium."""

import json
import random
import shutil
import struct

import pytest
from api.replay import XML_TEMPLATE, Replay, copy_model
from harness import EMBEDDERS, MODELS, TESTS, wait_for
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a daemon's page, which must throw nothing, break no policy and ask no other server."""
    contexts, faults = [], []

    def open_page(daemon, view="", **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(daemon.url) or faults.append(request.url))
        page.goto(f"{daemon.url}/{view}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def replay(serve, tmp_path):
    return Replay(serve(copy_model(tmp_path), "--chat-template", XML_TEMPLATE, script={}))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answered(page):
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    return page.locator(".assistant").last


MARKDOWN = """\
# Plan
Some **bold *and* more**, `a < b`, snake_case_name, 2 * 3 * 4 and [a link](https://example.com/a_(b)).

3. three
   - inner
4. four

| Name | Size |
| --- | --: |
| a \\| b | 7 |

> quoted

```rust
let a = "**<b>**";

```
"""


def test_markdown_code_and_folded_reasoning(replay, visit):
    replay.says(f"Let me think.</think>{MARKDOWN}")
    page = visit(replay.daemon, permissions=["clipboard-read", "clipboard-write"])
    say(page, "Hi.")
    answer = answered(page)
    for selector, texts in {
        "h2": ["Plan"],
        "strong": ["bold and more"],
        "em": ["and"],
        "p code": ["a < b"],
        "a[href='https://example.com/a_(b)']": ["a link"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul li": ["inner"],
        "td": ["a | b", "7"],
        "blockquote": ["quoted"],
    }.items():
        assert answer.locator(selector).all_text_contents() == texts, selector
    answer.locator("figure").get_by_role("button").click()
    expect(answer.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == 'let a = "**<b>**";\n'
    expect(answer.get_by_text("Let me think.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Let me think.")).to_be_visible()


def test_no_text_becomes_html(replay, visit):
    html = "<img src=x onerror=alert(1)><script>alert(1)</script> [a](javascript:alert(1))"
    replay.says(f"{html}</think>{html} ![b](https://example.com/b.png)\n\n{'>' * 500} deep")
    page = visit(replay.daemon)
    say(page, html)
    answer = answered(page)
    assert page.locator("main").locator("img, script").count() == 0
    assert [link.get_attribute("href") for link in answer.locator("a").all()] == ["https://example.com/b.png"]
    assert page.locator("#messages").text_content().count(html) == 3


def test_stop_cancels_the_job_and_retry_asks_again(replay, visit):
    replay.says("</think>Half and the rest.", hold_after=len(replay.tokenize("</think>Half")))
    page = visit(replay.daemon)
    say(page, "Hi.")
    expect(page.locator(".assistant")).to_contain_text("Half")
    page.get_by_role("button", name="Stop").click()
    expect(answered(page)).to_contain_text("Stopped")
    wait_for(lambda: "Cancel" in replay.daemon.received()[-1], "the job to be cancelled")
    replay.says("</think>Whole.")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".assistant p")).to_have_text(["Whole."])
    assert "Half" not in replay.prompt()


def test_history_and_settings_outlive_the_page(replay, visit):
    replay.says("Hm.</think>First answer.")
    page = visit(replay.daemon, color_scheme="light")
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Theme").select_option("dark")
    page.keyboard.press("Escape")
    for question in "One?", "Two?":
        page.get_by_role("button", name="New chat").click()
        say(page, question)
        answered(page)

    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.get_by_role("button", name="Delete Two?").click()
    page.get_by_role("button", name="One?", exact=True).click()
    say(page, "More?")
    expect(page.locator(".assistant p")).to_have_text(["First answer."] * 2)
    assert replay.job()["sampling"]["temperature"] == 0
    assert all(text in replay.prompt() for text in ("Be brief.", "One?", "Hm.", "First answer.", "More?"))
    page.reload()
    expect(page.locator("#chats li")).to_have_count(1)


def test_images_are_offered_only_with_vision_and_large_ones_shrink(replay, visit):
    def picture(side):
        rows = random.Random(1).randbytes(3 * side * 100)
        return b"BM" + struct.pack("<IIIIHHHH", 26 + len(rows), 0, 26, 12, side, 100, 1, 24) + rows

    page = visit(replay.daemon)
    expect(page.locator("#state")).to_have_text("ready")
    page.locator("#picker").set_input_files({"name": "a.bmp", "mimeType": "image/bmp", "buffer": picture(4)})
    expect(page.get_by_role("alert")).to_contain_text("--vision")

    page.route("**/health?*", lambda route: route.fulfill(json={"images": True}))
    page.reload()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    files = {"broken.bmp": b"BM", "wide.bmp": picture(3072)}
    chooser.value.set_files([{"name": name, "mimeType": "image/bmp", "buffer": file} for name, file in files.items()])
    expect(page.get_by_role("alert")).to_contain_text("broken.bmp")
    expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 1536)
    with page.expect_request("**/completions") as sent:
        say(page, "What is it?")
    image, text = sent.value.post_data_json["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/jpeg;base64,/9j/") and text["text"] == "What is it?"
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalHeight", 50)


def test_errors_are_shown_in_the_servers_words(replay, visit):
    replay.daemon.script(tokens=[1], job_error={"OutOfMemory": "no room"})
    page = visit(replay.daemon)
    say(page, "Hi.")
    expect(page.get_by_role("alert")).to_have_text("no room")
    say(page, "7" * 5000)
    expect(page.get_by_role("alert").last).to_contain_text("maximum context length")
    replay.daemon.cli("stop")
    expect(page.locator("#state")).to_have_text("offline")


def test_the_page_asks_for_the_key_and_follows_a_load(launch, visit):
    daemon = launch(MODELS / "llama", "--api-key", "secret", script={"hold_load": True})
    assert daemon.get("/api/strata").status == 401
    assert daemon.get("/", {"Host": "elsewhere.example"}).status == 403
    page = visit(daemon)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("secret\n")
    expect(page.locator("#notice")).to_contain_text("reading weights")
    expect(page.locator("#notice progress")).to_have_js_property("value", 0.5)
    daemon.script()
    expect(page.locator("#state")).to_have_text("ready")


def test_the_monitor_shows_each_card(serve, visit, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "cuda")
    from stand_in import MOE, driver

    page = visit(serve(MOE, env=driver(cards=2)), "#monitor")
    expect(page.locator("#memory dt")).to_have_text(["GPU 0", "GPU 1", "RAM", "Mapped"])


def test_the_monitor_shows_the_real_engine_and_fits_a_phone(serve, visit):
    daemon = serve(MODELS / "granitemoe")
    assert daemon.post("/v1/completions", {"prompt": [1] * 40, "max_tokens": 3, "ignore_eos": True}).status == 200
    assert daemon.post("/v1/completions", {"prompt": 7}).status == 400

    def uses():
        return {sum(layer) for layer in daemon.get("/api/strata").json()["expert_use"]}

    used = json.loads((MODELS / "granitemoe/config.json").read_text())["num_experts_per_tok"]
    wait_for(lambda: max(uses(), default=0) == 42 * used, "every token's experts to be counted")

    page = visit(daemon, "#monitor", viewport={"width": 360, "height": 700})
    expect(page.locator("#requests td:nth-child(3)")).to_have_text(["invalid_request", "ok"])
    expect(page.locator("#generated")).to_contain_text("3 tokens in all")
    expect(page.locator("#memory dd").nth(1)).not_to_have_text("0 MiB")
    expect(page.get_by_role("img", name="Map of expert use")).to_be_visible()
    for view in "Monitor", "Chat":
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_picker_chooses_among_the_models_that_generate(serve, visit, tmp_path):
    models = {"first": MODELS / "llama", "<b>second": MODELS / "qwen3", "embed": EMBEDDERS / "bert", "lost": "/none"}
    config = {"models": {name: str(model) for name, model in models.items()}, "max_tokens": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    daemon = serve(None, "--config", tmp_path / "config.json")
    page = visit(daemon)
    picker = page.get_by_label("Model", exact=True)
    expect(picker.get_by_role("option")).to_have_text(["<b>second", "first", "lost"])
    picker.select_option("first")
    say(page, "Hi")
    answered(page)
    assert daemon.requests()[0]["model"] == "first"
    page.reload()
    expect(picker).to_have_value("first")
    expect(page.locator("#state")).to_have_text("ready")

    daemon.cli("load", "lost")
    page.get_by_role("link", name="Monitor").click()
    rows = ["<b>secondunloaded", "embedunloadedembedding", "firstready", "lostfailed: cannot open the model /none"]
    expect(page.locator("#models tbody tr")).to_contain_text(rows)
