"""The page's conversation: what is sent, what is kept, and what it says when something fails."""

import signal

import pytest
from playwright.sync_api import expect

from tests.clients.browsing import (
    PAUSING,
    answered,
    ask,
    next_poll,
    note,
    picture,
    sent_by,
    visit,
)

pytest_plugins = ["tests.clients.page_fixtures"]


def send_again(page):
    return sent_by(page, page.get_by_role("button", name="Send again").first.click)


def test_a_reload_keeps_the_conversation_the_draft_and_the_model(page, home):
    visit(page, home, "thinker")
    ask(page, "Hello")
    expect(note(page)).to_contain_text("thinker, ")
    page.keyboard.type("half a thought")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Hello")
    expect(page.locator("#text")).to_have_value("half a thought")
    expect(page.locator("#model")).to_have_value("thinker")
    assert ask(page, "!")[:2] == ["Hello", "Hello"]


@pytest.mark.parametrize(("begun", "outcome"), [("", "Not answered."), ("half", "Cut off.")])
def test_a_reload_during_an_answer_is_named_as_the_cause(page, home, begun, outcome):
    visit(page, home)
    ask(page, f"say {begun}^")
    expect(page.locator(".answer")).to_have_text(begun)
    page.reload()
    expect(note(page)).to_have_text(f"{outcome} The page was reloaded or left.")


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
    assert [each.rstrip() for each in ask(page, "")] == ["slow 2000", shown, " go on"]


def test_a_question_without_an_answer_is_not_sent_with_the_next(page, home):
    visit(page, home)
    ask(page, "say ^")
    page.click("#stop")
    expect(note(page)).to_contain_text("Stopped")
    assert ask(page, "count 0") == ["count 0"]
    expect(note(page)).to_contain_text("token")
    assert ask(page, "say hi") == ["say hi"]
    expect(page.locator("article small")).to_contain_text(["Not answered.", "Not answered.", "tok"])


def test_send_again_tries_the_turn_in_its_place(page, home, go_on):
    visit(page, home)
    answered(page, "say one")
    ask(page, "say two\n\nand\n\na half^")
    expect(page.locator(".answer").last).to_contain_text("a half")
    page.reload()
    answered(page, "say three")

    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    assert send_again(page) == ["say one", "one", "say two\n\nand\n\na half^"]
    expect(page.locator("article").nth(1)).to_contain_text("a halfCut off. The gateway cannot")
    assert send_again(page) == ["say one", "one", "say two\n\nand\n\na half^"]
    go_on()
    expect(page.locator(".answer p")).to_have_text(["one", "two", "and", "a half^", "three"])
    expect(page.locator(".question")).to_have_count(3)


def test_a_new_chat_can_be_undone(page, home):
    visit(page, home)
    undo = page.get_by_role("button", name="Undo")
    ask(page, "say old^")
    expect(page.locator(".answer")).to_have_text("old")
    expect(undo).to_be_hidden()
    page.dblclick("#reset")
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    assert ask(page, "say new") == ["say new"]
    expect(note(page)).to_contain_text("token")
    undo.click()
    expect(page.locator(".answer")).to_have_text("old")
    expect(note(page)).to_have_text("Stopped.")
    assert ask(page, "say more") == ["say old^", "old", "say more"]
    undo.click()
    expect(page.locator(".answer")).to_have_text("new")


def test_a_draft_that_is_too_large_is_reported_and_the_rest_is_kept(page, home):
    visit(page, home)
    answered(page, "say before")
    # A hidden field is not laid out, which for this much text would take many seconds.
    page.locator("#text").evaluate("""(field) => {
        field.hidden = true;
        field.value = "five ".repeat(1100000);
        field.dispatchEvent(new Event("input"));
    }""")
    expect(page.locator("#unsaved")).to_contain_text("A reload would lose the draft.")
    page.click("#send")
    expect(page.locator("#notice")).to_contain_text("over 4 MiB")
    assert page.locator("#text").evaluate("(field) => field.value.length") == 5_500_000
    page.select_option("#model", "thinker")
    page.reload()
    expect(page.locator("#model")).to_have_value("thinker")
    expect(page.locator(".answer")).to_have_text("before")
    expect(page.locator("#unsaved")).to_be_hidden()


def test_a_conversation_that_cannot_be_kept_is_reported(page, home):
    page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('off'); }")
    visit(page, home)
    expect(answered(page, "say hi")).to_have_text("hi")
    expect(page.locator("#unsaved")).to_contain_text("A reload would lose the conversation")


def test_the_key_is_asked_for_first_and_a_wrong_one_is_refused(page, counter, site):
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


def test_typing_stays_in_its_field_when_the_key_changes(page, counter, site):
    with site.gateway("--queue", "counting") as gateway:
        visit(page, gateway.address)
        page.keyboard.type("half a")
    with site.gateway("--queue", "counting", "--api-key", "secret", port=gateway.port):
        expect(page.locator("#lock")).to_be_visible()
        page.keyboard.type(" thought")
        expect(page.locator("#text")).to_have_value("half a thought")
        page.type("#key", "sec")
    with site.gateway("--queue", "counting", port=gateway.port):
        expect(page.locator("#lock")).to_be_hidden()
        page.keyboard.type("ret")
        expect(page.locator("#text")).to_have_value("half a thought")


def test_a_question_outlasts_its_worker_and_its_gateway(page, counter, site):
    flags = "--queue", "counting", "--queue", "frail"
    with site.gateway(*flags) as gateway:
        with site.worker(PAUSING, "chosen", "frail") as worker:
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
    send_again(page)
    expect(note(page)).to_have_text("Not answered. The gateway cannot be reached.")

    with (
        site.gateway(*flags, port=gateway.port),
        site.worker(PAUSING, "chosen", "frail") as worker,
    ):
        worker.ready()
        page.reload()
        page.get_by_role("button", name="Send again").press("Enter")
        expect(page.locator(".answer")).to_have_text("at last")
        expect(note(page)).to_contain_text("chosen, ")


def test_an_answer_that_stalls_says_what_it_waits_for(page, site):
    # With this flag a model stays listed without a worker, so the list is no sign of life.
    with site.gateway("--queue", "mortal", "--wait-for-worker") as gateway:
        with site.worker(PAUSING, "mortal-model", "mortal") as worker:
            worker.ready()
            visit(page, gateway.address, "mortal-model")
            ask(page, "say one^two^")
            expect(page.locator(".answer")).to_have_text("one")
            expect(note(page)).to_have_text("Waiting for the worker.")
        expect(note(page)).to_have_text("Waiting for a worker. None serves this model now.")
        with site.worker(PAUSING, "mortal-model", "mortal") as worker:
            worker.ready().send_signal(signal.SIGUSR1)
            expect(page.locator(".answer")).to_have_text("one^two")
            expect(note(page)).not_to_contain_text("None serves")
            gateway.kill()
            expect(note(page)).to_have_text("Cut off. The gateway cannot be reached.")


def test_a_model_that_is_replaced_gives_way_to_the_one_on_its_queue(page, counter, site):
    with site.gateway("--queue", "counting", "--queue", "changing") as gateway:
        with site.worker(PAUSING, "old", "changing") as worker:
            worker.ready()
            visit(page, gateway.address, "old")
        expect(page.locator("#model option:checked")).to_have_text("No worker: old")
        page.reload()
        next_poll(page)
        with site.worker(PAUSING, "new", "changing") as worker:
            worker.ready()
            expect(page.locator("#model option:checked")).to_have_text("new")
            expect(page.locator("#notice")).to_have_text("The model is now new, in place of old.")
            ask(page, "say hi")
            expect(note(page)).to_contain_text("new, ")
    with site.gateway("--queue", "counting", port=gateway.port):
        expect(page.locator("#model option:checked")).to_have_text("counter")
