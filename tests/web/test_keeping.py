"""The page loses nothing."""

import base64
import json

from playwright.sync_api import expect

from web.browsing import another_tab, answered, attach, picture, press, pretend_vision, say

PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


def chat(page, question):
    press(page, "New chat")
    say(page, question)
    answered(page)


def titles(page):
    return page.locator("#chats li > :first-child")


def test_two_tabs_follow_each_other(replay, visit):
    replay.says("</think>Yes.")
    a = visit(replay.daemon)
    chat(a, "One?")
    b = another_tab(a)
    for page, question, count in (a, "Two?", 2), (b, "Three?", 3):
        say(page, question)
        for each in a, b:
            expect(each.locator(".assistant footer span")).to_contain_text(["per second"] * count)
    assert "Two?" in replay.prompt()

    for page in a, b:
        press(page, "Settings")
    a.get_by_label("System prompt").fill("Be brief.")
    b.get_by_label("Theme").select_option("dark")
    expect(a.get_by_label("Theme")).to_have_value("dark")
    a.reload()
    expect(a.locator(".user")).to_have_text(["One?", "Two?", "Three?"])
    expect(a.get_by_label("System prompt")).to_have_value("Be brief.")


def test_an_answer_goes_on_in_another_chat_and_is_marked_if_its_tab_is_closed(replay, visit):
    held = {"hold_after": len(replay.tokenize("</think>Half"))}
    replay.says("</think>Half and the rest.", **held)
    page = visit(replay.daemon)
    say(page, "One?")
    expect(page.locator(".assistant")).to_contain_text("Half")
    press(page, "New chat")
    replay.says("</think>Half and the rest.")
    press(page, "One?")
    expect(answered(page)).to_contain_text("Half and the rest.")

    replay.says("</think>Half and the rest.", **held)
    say(page, "Two?")
    other = another_tab(page)
    expect(other.locator(".assistant p")).to_have_text(["Half and the rest.", "Half"])
    expect(other.locator("#send")).to_have_text("Stop")
    page.close()
    expect(answered(other)).to_contain_text("cut off when its tab was closed")


def test_a_retry_that_fails_keeps_the_answer(replay, visit):
    replay.says("</think>Good.")
    page = visit(replay.daemon)
    chat(page, "Hi.")
    replay.daemon.cli("stop")
    for _ in range(2):
        press(page, "Retry")
        expect(page.locator(".assistant p")).to_have_text(["Good.", "The server does not answer."])


def test_a_double_click_deletes_one_chat_and_that_can_be_undone(replay, visit):
    replay.says("</think>Yes.")
    page = visit(replay.daemon)
    for question in "One?", "Two?", "Three?":
        chat(page, question)
    page.get_by_role("button", name="Delete Two?").dblclick(delay=60)
    expect(titles(page)).to_have_text(["Three?", "One?"])
    press(page, "Undo")
    expect(titles(page)).to_have_text(["Three?", "Two?", "One?"])
    page.reload()
    expect(titles(page)).to_have_text(["Three?", "Two?", "One?"])


def test_each_chat_keeps_its_draft_and_chats_can_be_named_found_and_ordered(replay, visit):
    replay.says("</think>Yes.")
    page = visit(replay.daemon)
    box = page.get_by_label("Message")
    chat(page, "## Why\nis " + "very " * 20 + "odd?")
    box.fill("unsent")
    chat(page, "Two?")
    expect(box).to_have_value("")
    titles(page).last.click()
    page.reload()
    expect(box).to_have_value("unsent")
    box.press("Enter")
    expect(titles(page)).to_have_text(["Why is" + " very" * 10 + "…", "Two?"])
    press(page, "Rename Two?")
    page.keyboard.type("<b>Mine\n")
    page.get_by_label("Search chats").fill("two")
    expect(titles(page)).to_have_text(["<b>Mine"])


def test_a_question_can_be_edited_or_removed(replay, visit):
    replay.says("</think>Yes.")
    page = visit(replay.daemon)
    chat(page, "One?")
    say(page, "7" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    press(page, "Edit")
    page.get_by_label("Question").fill("Shorter?")
    press(page, "Save")
    expect(page.locator(".assistant p")).to_have_text(["Yes.", "Yes."])
    page.get_by_role("button", name="Remove").first.click()
    expect(page.locator("article")).to_contain_text(["Shorter?", "Yes."])
    press(page, "Undo")
    expect(page.locator(".user")).to_have_text(["One?", "Shorter?"])


def test_many_photos_are_kept_and_a_question_waits_for_them(replay, visit):
    slow = "const own = createImageBitmap; createImageBitmap = (file) => new Promise((go) => setTimeout(go, 100)).then(() => own(file))"
    page = visit(replay.daemon, script=slow)
    pretend_vision(page)
    attach(page, *(picture(800, 600, seed) for seed in range(16)))
    with page.expect_request("**/completions") as sent:
        say(page, "These?")
    assert len(sent.value.post_data_json["messages"][0]["content"]) == 17 and len(sent.value.post_data) > 6e6
    answered(page)
    page.reload()
    expect(page.locator(".user img").nth(15)).to_have_js_property("naturalWidth", 800)
    expect(page.locator("#toasts")).to_be_empty()


def test_text_that_is_pasted_with_a_picture_stays(replay, visit):
    page = visit(replay.daemon)
    pretend_vision(page)
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", "words");
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.gif", {type: "image/gif"}));
        return box.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));
    }"""
    assert page.get_by_label("Message").evaluate(paste, list(base64.b64decode(PIXEL.split(",")[1])))
    expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 1)


def test_a_browser_that_keeps_nothing_says_so_and_still_chats(replay, visit):
    replay.says("</think>Yes.")
    full = "IDBObjectStore.prototype.put = () => { throw new DOMException('full', 'QuotaExceededError') }"
    page = visit(replay.daemon, script=full)
    chat(page, "Hi.")
    expect(page.locator("#toasts span")).to_contain_text(["cannot keep your changes (full)"])


def test_chats_of_version_1_open_whole_and_move_to_another_browser(replay, visit, tmp_path):
    messages = [
        {"role": "user", "content": "Old?", "images": [PIXEL]},
        {"role": "assistant", "content": "**Yes.**", "reasoning_content": "Hm.", "note": "3 tokens", "error": "Late."},
    ]
    settings = {"system": "Be old.", "temperature": "0.5", "top_p": "", "theme": "dark", "key": ""}
    saved = {
        "strata.chat.1700000000000": messages,
        "strata.chat.1600000000000": [{"role": "user", "content": "Older?"}],
    }
    saved["strata.settings"] = settings
    origin = {"origin": replay.url, "localStorage": [{"name": k, "value": json.dumps(v)} for k, v in saved.items()]}

    def is_whole(page):
        expect(titles(page)).to_have_text(["Old?", "Older?"])
        press(page, "Old?")
        expect(page.locator(".user img")).to_have_attribute("src", PIXEL)
        expect(page.locator(".assistant")).to_have_text("ReasoningHm.Yes.Late.CopyRetry3 tokens")

    page = visit(replay.daemon, storage_state={"cookies": [], "origins": [origin]})
    is_whole(page)
    page.reload()
    is_whole(page)
    expect(page.get_by_label("System prompt")).to_have_value("Be old.")
    assert page.evaluate("localStorage.length") == 0
    with page.expect_download() as download:
        press(page, "Export")

    other = visit(replay.daemon)
    expect(other.get_by_label("Message")).to_be_enabled()
    (tmp_path / "wrong.json").write_text("[]")
    other.locator("#import-picker").set_input_files([download.value.path(), tmp_path / "wrong.json"] * 2)
    expect(other.locator("#toasts")).to_contain_text("Imported 0 new messages")
    expect(other.locator("#toasts")).to_contain_text("wrong.json was not imported")
    is_whole(other)
