"""The streaming service in a real browser, with a SIGKILL in the middle of a reply."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import missing
from tests.support.provider import MODELS, Provider, Reply


@contextmanager
def service(listener, env):
    """Leaving the block kills it."""
    port = listener.fileno()
    command = [sys.executable, "-m", "uvicorn", "examples.streaming_service:app", "--fd", str(port)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=os.environ | env, pass_fds=[port]) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_reply_streams_and_survives_a_restart(tmp_path):
    chromium = shutil.which("chromium") or missing("Chromium", "apt-get install chromium")
    hold, patience = threading.Event(), {"timeout": 60_000}
    with (
        Provider() as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        sync_playwright() as playwright,
    ):
        server.script(Reply("Hi."), Reply("Once upon ", hold=hold), Reply("<b>The end.</b>"))
        env = {"MODEL": f"anthropic:{MODELS['anthropic']}", "PERDURE_STORE": str(tmp_path)}
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        lines, box = page.locator("#log p"), page.get_by_label("Message")
        said = ["user: Hello", "assistant: Hi.", "user: A story", "assistant: <b>The end.</b>"]

        with service(listener, env | server.env):
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/", **patience)
            box.fill("Hello")
            box.press("Enter")
            expect(lines).to_have_text(said[:2], **patience)
            box.fill("A story")
            box.press("Enter")
            expect(page.locator("#draft")).to_have_text("Once", **patience)
        hold.set()

        with service(listener, env | server.env):
            expect(lines).to_have_text(said, **patience)
            expect(page.locator("#draft")).to_be_empty()
            page.reload()
            expect(lines).to_have_text(said, **patience)
        assert len(server.requests) == 3
