"""The page's main path in Firefox, whose storage and MathML are its own. Playwright drives only its own build of it."""

import shutil

import pytest
from harness import wait_for

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.full, pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")]


@pytest.fixture
def firefox(tmp_path):
    from marionette_driver.marionette import Marionette

    browser = Marionette(bin=FIREFOX, port=0, headless=True, gecko_log=str(tmp_path / "firefox.log"))
    browser.start_session()
    yield browser
    browser.quit()
    browser.cleanup()


def test_a_chat_is_shown_kept_and_shared_between_tabs(replay, firefox):
    def shows(selector, *texts):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        wait_for(lambda: firefox.execute_script(script, [selector]) == list(texts), f"{texts} in {selector}")

    def say(text):
        shows("#state", "ready")
        firefox.find_element("id", "draft").send_keys(text)
        firefox.find_element("id", "send").click()

    replay.says("</think>**Yes**, $x^2$.")
    first = firefox.current_window_handle
    firefox.navigate(replay.url)
    say("One?")
    shows(".assistant :is(strong, msup, button)", "Yes", "x2", "Copy", "Retry")
    firefox.switch_to_window(firefox.open("tab")["handle"])
    firefox.navigate(replay.url)
    say("Two?")
    shows(".assistant button", "Copy", "Copy", "Retry")
    firefox.switch_to_window(first)
    shows(".user", "One?", "Two?")
    firefox.refresh()
    shows(".assistant strong", "Yes", "Yes")
    shows("#toasts", "")
