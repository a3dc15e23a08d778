"""Chromium, and the workers and the gateway that the page's tests share."""

import shutil
import signal

import pytest
from playwright.sync_api import sync_playwright

from tests.clients.browsing import PAUSING
from tests.clients.conftest import AGENT

OFFLINE = "--disable-background-networking", "--disable-component-update", "--disable-sync"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab whose test fails if a script raises, or does what the page's policy forbids."""
    page, faults = browser.new_page(viewport={"width": 1000, "height": 640}), []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="session")
def counter(site):
    with site.worker(PAUSING, "counter", "counting", "--max-new-tokens", 9000) as worker:
        yield worker.ready()


@pytest.fixture
def go_on(counter):
    """Lets the model `counter` write the `^` that it waits at."""
    return lambda: counter.send_signal(signal.SIGUSR1)


@pytest.fixture(scope="session")
def home(site, counter):
    with (
        site.worker(AGENT, "thinker", "thinking", "--max-context", 800) as thinker,
        site.gateway("--queue", "counting", "--queue", "thinking") as gateway,
    ):
        thinker.ready()
        yield gateway.address
