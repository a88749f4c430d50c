import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.needs import missing

SERVE = """
import sys, perdure, perdure.viewer
perdure.viewer.serve(perdure.open(sys.argv[1]), on_ready=lambda url: print(url, flush=True))
"""
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

expect.set_options(timeout=30_000)


@pytest.fixture
def server(location):
    """The viewer in a process of its own, which must end quietly on Ctrl-C."""
    with subprocess.Popen(
        [sys.executable, "-c", SERVE, location],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        process.url = process.stdout.readline().strip()
        yield process
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "")
            assert process.returncode == 0


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture(scope="module")  # Playwright holds an event loop, which other modules must not meet
def browser():
    path = shutil.which("chromium") or missing("Chromium", "apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def new_page(browser):
    """Pages that fail the test on a script's error, a dialog or a breach of the policy."""
    faults = []

    def make(**options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        return page

    with ExitStack() as stack:
        yield make
    assert faults == []


@pytest.fixture
def page(new_page):
    return new_page()
