"""The page in Chromium. `LLMBUS_SCREENSHOTS=DIR` keeps pictures of it."""

import json
import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clients.conftest import AGENT, SCRIPTED

expect.set_options(timeout=30_000)
OFFLINE = "--disable-background-networking", "--disable-component-update", "--disable-sync"
MARKUP = "<img src=x onerror=alert(1)>"
CODE = f"Use `print`, not {MARKUP}:\n\n```python\ndef f():\n    return {'1 + ' * 30}1\n```\nDone."


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1000, "height": 640}), []
    page.on("pageerror", lambda error: faults.append(error.message))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def home(site):
    with (
        site.worker(SCRIPTED, "counter", "counting", "--max-new-tokens", 9000) as counter,
        site.worker(AGENT, "thinker", "thinking", "--max-context", 800) as thinker,
        site.gateway("--queue", "counting", "--queue", "thinking") as gateway,
    ):
        counter.ready(), thinker.ready()
        yield gateway.address


def visit(page, address, model="counter"):
    page.goto(address)
    page.select_option("#model", model)
    page.focus("#text")


def ask(page, text):
    """By keyboard. Returns the messages that were sent."""
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.insert_text(text)
        page.keyboard.press("Enter")
    return json.loads(sent.value.post_data)["messages"]


def note(page):
    return page.locator("article small").last


def picture(page, name):
    if folder := os.environ.get("LLMBUS_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def test_a_reload_keeps_the_conversation_the_draft_and_the_model(page, home):
    visit(page, home, "thinker")
    ask(page, "Hello")
    expect(note(page)).to_contain_text("thinker, ")
    page.keyboard.type("half a thought")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Hello")
    expect(page.locator("#text")).to_have_value("half a thought")
    expect(page.locator("#model")).to_have_value("thinker")
    assert [each["content"] for each in ask(page, "!")][:2] == ["Hello", "Hello"]


def test_reasoning_is_folded_code_is_readable_and_markup_stays_text(page, home):
    visit(page, home, "thinker")
    assert ask(page, "    first = 1\n    second = 2")[0]["content"].startswith("    first")
    expect(note(page)).to_contain_text("tokens")
    ask(page, CODE)
    expect(note(page)).to_contain_text("tokens")
    answer, reasoning = page.locator(".answer").last, page.locator(".reasoning").last
    assert answer.locator("pre").text_content().startswith("def f():\n    return 1")
    expect(answer.locator("pre")).to_have_css("font-family", "ui-monospace, monospace")
    expect(answer).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    expect(reasoning.locator("p")).to_be_hidden()
    reasoning.locator("summary").press("Enter")
    expect(reasoning.locator("p")).to_have_text("Let me see.", use_inner_text=True)
    picture(page, "wide")

    page.set_viewport_size({"width": 320, "height": 568})
    page.reload()
    expect(page.locator("#summary")).to_have_text("2 workers, 0 running, 0 waiting")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#log").bounding_box()["height"] > 380
    picture(page, "narrow")

    ask(page, "more " * 70)
    expect(note(page)).to_contain_text("no longer sees the start of this chat")


def test_the_model_gets_a_stopped_answer_as_it_is_shown(page, home):
    visit(page, home)
    page.fill("#text", "slow 2000")
    page.dblclick("#send")
    page.keyboard.type(" go on")  # with the focus on a button, the space would press it
    expect(page.locator(".answer")).to_contain_text("0 1 2 3 4 5 6 7 8 9")
    expect(page.locator("#stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(note(page)).to_have_text("Stopped.")
    shown = page.locator(".answer").text_content()
    assert [each["content"] for each in ask(page, "")] == ["slow 2000", shown, " go on"]


def test_the_key_is_asked_for_first_and_a_wrong_one_is_refused(page, home, site):
    with site.gateway("--queue", "counting", "--api-key", "sécret") as gateway:
        page.goto(gateway.address)
        expect(page.locator("#key")).to_be_focused()
        expect(page.locator("#why")).to_contain_text("needs its API key")
        page.keyboard.type("wrong\n")
        expect(page.locator("#why")).to_contain_text("refused")
        page.fill("#text", "say hi")
        page.click("#send")
        expect(page.locator("#text")).to_have_value("say hi")
        picture(page, "key")
        page.fill("#key", "sécret")
        page.keyboard.press("Enter")
        expect(page.locator("#text")).to_be_focused()
        page.reload()
        ask(page, "")
        expect(page.locator(".answer")).to_have_text("hi")


def test_a_question_outlasts_its_worker_and_its_gateway(page, home, site):
    flags = "--queue", "counting", "--queue", "frail"
    with site.gateway(*flags) as gateway:
        with site.worker(SCRIPTED, "chosen", "frail") as worker:
            worker.ready()
            visit(page, gateway.address, "chosen")
        expect(page.locator("#model option:checked")).to_have_text("No worker: chosen")
        expect(page.locator("#summary")).to_have_text("1 worker, 0 running, 0 waiting")
        ask(page, "say at last")
        expect(note(page)).to_have_text("Not answered. No worker serves this model at the moment.")

        gateway.send_signal(signal.SIGSTOP)
        expect(page.locator("#summary")).to_contain_text("cannot be reached. The figures are from")
        expect(page.locator("#queues")).to_have_class("stale")
        picture(page, "stale")
    page.get_by_role("button", name="Send again").click()
    expect(note(page)).to_have_text("Not answered. The gateway cannot be reached.")

    with (
        site.gateway(*flags, port=gateway.port),
        site.worker(SCRIPTED, "chosen", "frail") as worker,
    ):
        worker.ready()
        page.reload()
        page.get_by_role("button", name="Send again").press("Enter")
        expect(page.locator(".answer")).to_have_text("at last")
        expect(note(page)).to_contain_text("chosen, ")
