"""Stored text stays text, in each place where a page or the export shows it."""

import socket

import pytest
from playwright.sync_api import expect

import perdure
from perdure.testing import call, script
from perdure.viewer import export_html

ACTIVE = "script, iframe, object, img, style, base, meta, [style], [onerror], [onload]"


@pytest.fixture
def markup():
    """Text that would reach for a port of our own, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        at = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        yield (
            f"\"'></title></pre></textarea><img src={at} onerror=alert(1)><script>alert(2)</script>"
            f"\x1b[31m\x00\u202e\ud800 {{{{ 7*7 }}}} &#x202e;\n\n![a]({at}) [b]({at}) <{at}> "
            f"[c](javascript:alert(3))\n\n<iframe src={at}></iframe>\n\n[d]: {at}hidden"
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def hostile_session(store, text):
    session = store.session(text, metadata={"run": text})
    first = session.append(text, id=text)
    blocks = [
        {"type": "thinking", "thinking": text},
        {"type": "image", "mimeType": text, "data": "AAAA"},
        {"type": "image", "mimeType": "image/png", "data": text},
        {"type": "image", "mimeType": "text/html", "data": "AAAA"},
        {"type": "toolCall", "id": text, "name": text, "arguments": {text: text, "items": [text]}},
        {"type": text, text: text},
    ]
    session.append({"role": "assistant", "content": blocks, "model": text})
    session.append({"role": "toolResult", "toolCallId": text, "toolName": text, "content": text})
    session.append({"role": text, "content": text})
    session.append_custom(text, {text: text})
    session.create_lane(text, at=first.id).append(text)
    session.rename(text)
    session.label(first.id, text)
    return session


def assert_inert(page, own):
    expect(page.locator("main").locator(ACTIVE)).to_have_count(0)
    links = page.locator("main [href]").evaluate_all("(all) => all.map((each) => each.href)")
    assert [href for href in links if not href.startswith(own)] == []
    shown = page.locator("main").text_content()
    assert "<img src=" in shown and not set(shown) & set("\x1b\x00\u202e")


def test_in_the_pages(store, url, page, markup):
    @perdure.tool(approval=True)
    def pay(to: str) -> None: ...

    @perdure.step(name=markup)
    def fail(text: str) -> None:
        perdure.note(text)
        raise ValueError(text)

    @perdure.workflow(name=markup)
    def flow(text: str) -> None:
        fail(text)

    session = hostile_session(store, markup)
    perdure.Agent(script(call("pay", to=markup)), tools=[pay]).run(session.lane(markup), markup)
    with pytest.raises(ValueError, match="img"):
        store.run(flow, markup, id=markup)
    with store.state(markup).transaction() as draft:
        draft[markup] = {markup: markup}

    for path, clicks in [
        ("", [".need header a"]),
        ("sessions", ["td a", ".tree li:last-child a", "text=What the model sees"]),
        ("runs", ["td a"]),
        ("states", ["td a", "#document dt a", "#document dt a"]),
        ("search?q=onerror", [".hit"]),
    ]:
        page.goto(url + path)
        for selector in clicks:
            assert_inert(page, url)
            with page.expect_navigation() as navigation:
                page.locator(selector).first.click()
            assert navigation.value.ok
        assert_inert(page, url)
    page.goto(url)
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("Approved")
    assert not session.lane(markup).pending()


@pytest.mark.parametrize("location", ["files"], indirect=True)
def test_in_the_export(store, page, markup, tmp_path):
    with open(file := tmp_path / "session.html", "wb") as out:
        export_html(hostile_session(store, markup), out)
    page.goto(file.as_uri())
    assert_inert(page, file.as_uri())
    expect(page.locator(".prose").first).to_contain_text("\\x1b[31m")
    expect(page.locator(".prose").first).to_contain_text("/hidden")
    assert "<img src=" in page.title()


@pytest.mark.parametrize("location", ["files"], indirect=True)
def test_any_id_works_in_a_link_and_a_form(store, url, page):
    ids = ["..", "a/../b", " ", "a+b c&id=x#y%2F", "a\r\nb\n", "\x00", "\udc80", "0", "😀" * 1000]
    for number, id in enumerate(ids):
        store.session(id).append(f"Number {number}")
    for number, id in enumerate(ids):
        page.goto(url + "sessions")
        page.get_by_text(f"Number {number}").click()
        page.get_by_text("Steer…").click()
        page.locator("textarea").fill("Hi")
        page.get_by_role("button", name="Steer", exact=True).click()
        expect(page.locator(".queued")).to_be_visible()
        assert len(store.session(id).queued()) == 1
