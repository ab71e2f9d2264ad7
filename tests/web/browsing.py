"""What the page's tests share."""

from __future__ import annotations

import random
import struct

from playwright.sync_api import Locator, Page, expect


def say(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answered(page: Page) -> Locator:
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    return page.locator(".assistant").last


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).last.click()


def picture(width: int, height: int = 100, seed: int = 1) -> bytes:
    """A BMP of noise."""
    rows = random.Random(seed).randbytes(3 * width * height)
    return b"BM" + struct.pack("<IIIIHHHH", 26 + len(rows), 0, 26, 12, width, height, 1, 24) + rows


def attach(page: Page, *pictures: bytes) -> None:
    for number, file in enumerate(pictures):
        page.locator("#picker").set_input_files({"name": f"{number}.bmp", "mimeType": "image/bmp", "buffer": file})


def pretend_vision(page: Page) -> None:
    page.route("**/status", lambda route: route.fulfill(json=route.fetch().json() | {"images": True}))
    expect(page.get_by_role("button", name="Image", exact=True)).to_be_visible()


def another_tab(page: Page) -> Page:
    other = page.context.new_page()
    other.goto(page.url)
    return other
