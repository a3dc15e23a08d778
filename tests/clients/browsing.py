"""Steps that the page's tests share. `LLMBUS_SCREENSHOTS=DIR` keeps pictures of the page."""

import json
import os

from playwright.sync_api import expect

expect.set_options(timeout=30_000)
PAUSING = "tests.clients.pausing"


def visit(page, address, model="counter"):
    page.goto(address)
    page.select_option("#model", model)
    page.focus("#text")


def sent_by(page, action):
    """Returns the texts of the messages that the action sends."""
    with page.expect_request("**/chat/completions") as sent:
        action()
    return [each["content"] for each in json.loads(sent.value.post_data)["messages"]]


def ask(page, text):
    page.keyboard.insert_text(text)
    return sent_by(page, lambda: page.keyboard.press("Enter"))


def answered(page, text):
    """Asks, and returns the answer once it is complete."""
    ask(page, text)
    expect(note(page)).to_contain_text("token")
    return page.locator(".answer").last


def note(page):
    return page.locator("article small").last


def next_poll(page):
    """Waits until the page has acted on a status that it asked for after now."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.url.endswith("/status"))


def picture(page, name):
    if folder := os.environ.get("LLMBUS_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
