"""The page at /, in Chromium."""

import json
import os
import signal

from harness import EMBEDDERS, MODELS, TINY, wait_for
from playwright.sync_api import expect
from stand_in import MOE, driver

from web.browsing import answered, attach, picture, press, pretend_vision, say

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
    page = visit(replay.daemon)
    expect(page.locator("#state")).to_have_text("ready")
    attach(page, picture(4))
    expect(page.get_by_role("alert")).to_contain_text("--vision")

    pretend_vision(page)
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
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server does not accept this key.")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#notice")).to_contain_text("reading weights")
    expect(page.locator("#notice progress")).to_have_js_property("value", 0.5)
    daemon.script()
    expect(page.locator("#state")).to_have_text("ready")


def test_the_monitor_shows_each_card(serve, visit):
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

    page = visit(daemon, "#monitor", viewport={"width": 320, "height": 700})
    expect(page.locator("#requests td:nth-child(3)")).to_contain_text(["invalid_request: `prompt` must be", "ok"])
    expect(page.locator("#generated")).to_contain_text("3 tokens in all")
    expect(page.locator("#memory dd").nth(1)).not_to_have_text("0 MiB")
    expect(page.get_by_role("img", name="Map of expert use")).to_be_visible()
    for shown in "#model", "#state", "#open-settings", "#requests .error":
        page.locator(shown).scroll_into_view_if_needed()
        expect(page.locator(shown)).to_be_in_viewport(ratio=0.99)
    assert page.locator("#requests .scrolls").evaluate("box => box.scrollWidth <= box.clientWidth")
    for view in "Monitor", "Chat":
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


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


def test_code_like_text_stays_whole_and_maths_is_set(replay, visit):
    maths = "$e^{i\\pi}$, \\(a_1\\) and $\\oops$\n\n$$\n\\frac{1}{2}\n- x \\label{draft}\n$$"
    replay.says(f"</think>x**2 + y**2 is $5 or $6, see https://example.com/a_(b) and main.rs.\n\n{maths}")
    page = visit(replay.daemon)
    say(page, "Hi.")
    answer = answered(page)
    expect(answer.locator("p").first).to_have_text(
        "x**2 + y**2 is $5 or $6, see https://example.com/a_(b) and main.rs."
    )
    assert answer.locator("a").all_text_contents() == ["https://example.com/a_(b)"]
    assert [answer.locator(part).count() for part in ("math", "mfrac", "strong", "li", "[id]")] == [3, 1, 0, 0, 0]
    expect(answer.locator("code")).to_have_text("\\oops")


def test_copy_works_without_the_clipboard_api(replay, visit):
    replay.says("</think>Copy me.")
    page = visit(replay.daemon, script="delete Navigator.prototype.clipboard")
    say(page, "Hi.")
    answered(page).get_by_role("button", name="Copy").click()
    page.get_by_label("Message").press("Control+v")
    expect(page.get_by_label("Message")).to_have_value("Copy me.")


def test_the_reasoning_setting_reaches_the_template_and_a_refused_number_is_not_sent(replay, visit):
    replay.says("Yes.")
    page = visit(replay.daemon)
    say(page, "Hi.")
    answered(page)
    thinking, temperature = replay.prompt(), replay.job()["sampling"]["temperature"]
    press(page, "Settings")
    page.get_by_label("Reasoning").select_option("none")
    page.get_by_label("Temperature").press_sequentially("150")
    page.keyboard.press("Escape")
    expect(page.locator("#toasts")).to_contain_text("Temperature was not changed")
    press(page, "Retry")
    expect(page.locator(".assistant p")).to_have_text(["Yes."])
    assert "</think>" in replay.prompt() and "</think>" not in thinking
    assert replay.job()["sampling"]["temperature"] == temperature


def test_the_view_follows_a_stream_and_escape_stops_it_from_anywhere(replay, visit):
    text = "</think>" + "line\n\n" * 80 + "the end, but not quite"
    replay.says(text, hold_after=len(replay.tokenize(text)) - 2)
    page = visit(replay.daemon)
    say(page, "Hi.")
    expect(page.get_by_text("the end, but")).to_be_in_viewport()
    page.locator("#messages").focus()
    page.keyboard.press("Escape")
    expect(answered(page)).to_contain_text("Stopped")
    press(page, "Retry")
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_refused_load_and_a_crash_are_shown_beside_a_model_that_is_ready(replay, visit, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(TINY.read_bytes()[:-5000])
    page = visit(replay.daemon)
    replay.daemon.cli("load", tmp_path / "cut.gguf")
    expect(page.locator("#problem")).to_contain_text("truncated")
    expect(page.locator("#state")).to_have_attribute("data-state", "troubled")
    press(page, "Dismiss")
    expect(page.locator("#state")).to_have_attribute("data-state", "ready")
    os.kill(replay.daemon.starts()[0], signal.SIGKILL)
    expect(page.locator("#problem")).to_contain_text("SIGKILL")


def test_a_first_load_that_fails_leaves_its_reason(launch, visit):
    daemon = launch(MODELS / "llama", script={"hold_load": True})
    page = visit(daemon, "page/icon.svg")
    with page.expect_request("**/api/loaded?*"):
        page.goto(daemon.url)
    expect(page.locator("#notice")).to_contain_text("50%")
    daemon.script(load_error="no such luck")
    expect(page.locator("#state")).to_have_text("offline")
    expect(page.locator("#problem")).to_contain_text("no such luck")


def test_the_monitor_shows_a_prompt_being_read_and_nothing_of_a_dead_daemon(serve, visit, pool):
    daemon = serve(TINY, script={"hold_after": 0, "cached": 30})
    page = visit(daemon, "#monitor")
    pool.submit(daemon.post, "/v1/completions", {"prompt": [1] * 120})
    expect(page.locator("#monitor b")).to_have_text(["Reading, 25%", "1 running", "25% reused"])
    daemon.process.kill()
    expect(page.locator("#monitor b")).to_have_text(["\N{EN DASH}"] * 3)
