"""Live updates, the keyboard, the themes and a phone's width."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from perdure.testing import call
from tests.viewer import showcase

on_files = pytest.mark.parametrize("location", ["files"], indirect=True)

STUCK = """
import sys, time, perdure
from perdure.testing import call, script

@perdure.tool
def slow() -> None:
    time.sleep(300)

perdure.Agent(script(call("slow")), tools=[slow]).run(perdure.open(sys.argv[1]).session("s"), "Go")
"""


def test_an_update_keeps_what_was_typed_and_unfolded(store, url, page):
    session = store.session("s")
    session.extend([*(f"m{n}" for n in range(49)), call("look_up", order=7)])
    page.goto(url + "session?id=s")
    page.locator(".fold summary").click()
    page.get_by_text("Steer…").click()
    expect(page.locator("textarea")).to_be_focused()
    page.keyboard.type("half a sent")
    secret = session.append("a secret")
    expect(page.locator(".turn").last).to_contain_text("a secret")
    expect(page.locator(".turn").first).to_contain_text("m1")
    expect(page.locator(".tree")).to_contain_text("51 entries")
    page.keyboard.type("ence")
    expect(page.locator("textarea")).to_have_value("half a sentence")
    expect(page.locator(".fold > div")).to_be_visible()
    session.erase(secret.id)
    expect(page.locator(".turn").last).to_contain_text("[erased]")
    session.delete()
    expect(page.locator("#error")).to_contain_text("no session")
    store.session("s").append("Anew")
    expect(page.locator(".tree li")).to_contain_text(["1 entry"])


@on_files
def test_it_follows_the_end_unless_scrolled_away(store, url, page):
    session = store.session("s")
    session.extend([f"m{n}" for n in range(20)])
    page.goto(url + "session?id=s")
    session.extend([f"m{n}" for n in range(20, 30)])
    expect(page.get_by_text("m29")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 0)")
    session.append("m30")
    expect(page.get_by_text("m30")).to_be_attached()
    assert page.evaluate("scrollY") == 0


@on_files
def test_a_kill_shows_though_it_writes_nothing(location, server, page):
    page.goto(server.url + "session?id=s")
    with subprocess.Popen([sys.executable, "-c", STUCK, location]) as agent:
        try:
            expect(page.locator(".working")).to_have_text("Running slow…")
        finally:
            agent.kill()
    expect(page.locator("h1 .badge")).to_have_text("interrupted")
    expect(page.locator(".need").first).to_contain_text("slow was cut off")
    expect(page.get_by_role("status")).to_have_text("live")
    server.kill()
    server.wait()
    expect(page.get_by_role("status")).to_have_text("offline")


@on_files
def test_the_keyboard_alone_is_enough(store, url, page):
    session = showcase.waiting_for_approval(store)
    page.goto(url)

    def go(*keys):
        with page.expect_navigation():
            for key in keys:
                page.keyboard.press(key)

    page.keyboard.press("?")
    expect(page.locator("#keys")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#keys")).to_be_hidden()
    go("g", "s")
    go("j", "Enter")
    go("c")
    expect(page.locator(".tabs [aria-current]")).to_have_text("What the model sees")
    page.evaluate("scrollTo(0, 0)")
    for key in ("j", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".fold[open]")).to_have_count(2)
    go("/", *"cups", "Enter")
    expect(page.locator("h1")).to_contain_text("“cups”")
    go("g", "a")
    for key in ("j", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".ask[open] textarea")).to_be_focused()
    page.keyboard.type("just get it right")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("Denied")
    showcase.support.resume(session)
    assert any("just get it right" in message.text for message in session.messages())


@on_files
def test_the_theme_follows_the_system_until_one_is_chosen(url, new_page):
    def is_dark(page):
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    for scheme in ("light", "dark"):
        page = new_page(color_scheme=scheme)
        page.goto(url)
        assert is_dark(page) == (scheme == "dark")
        page.keyboard.press("t")
        page.goto(url + "runs")
        assert is_dark(page) != (scheme == "dark")


@on_files
def test_every_page_fits_a_phone(store, url, new_page):
    showcase.fill(store)
    long = "x" * 500
    store.session(long).extend([f"{long}\n\n```\n{long}\n```", call(long, **{long: long})])
    page = new_page(viewport={"width": 360, "height": 740})
    for path in [
        *("", "sessions", "runs", "states", "search?q=teapot", "state?id=job-board"),
        *("session?id=ticket-4821", f"session?id={long}", "run?id=report-week-53"),
    ]:
        page.goto(url + path)
        expect(page.locator("#count")).to_have_text("4")
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert (path, page.evaluate("document.documentElement.scrollWidth")) == (path, 360)
