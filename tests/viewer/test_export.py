import io

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

import perdure
from perdure.viewer import export_html
from tests.viewer import showcase


def test_one_file_holds_every_branch_and_fetches_nothing(store, page, tmp_path):
    session = showcase.waiting_for_approval(store)
    session.abort()
    showcase.support.resume(session)
    session.append([showcase.DOT, "word " * 10_000 + "END"])
    with open(file := tmp_path / "session.html", "wb") as out:
        export_html(session, out)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert requests == [file.as_uri()]
    expect(page.locator("script, form, link")).to_have_count(0)
    expect(page.locator(".turn")).to_have_count(len(session.entries()))
    expect(page.locator(".turn").first).to_have_css("border-top-left-radius", "10px")
    expect(page.locator(".turn img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".verbatim")).to_contain_text("word END")
    expect(page.locator(".turn .badge")).to_have_text(["aborted"] * 2)
    expect(page.locator(".fork")).to_have_count(1)
    page.locator(".tree").get_by_text("only a new lid").click()
    expect(page.locator(":target")).to_contain_text("only a new lid")


def test_branch_only_leaves_no_trace_of_the_others(store):
    export_html(showcase.waiting_for_approval(store), out := io.BytesIO(), branch_only=True)
    assert b"keep the cups" in out.getvalue() and b"only a new lid" not in out.getvalue()
    session = store.session("s")
    session.append("A false start")
    session.move(None)
    session.append("Hello")
    export_html(session, out := io.BytesIO(), branch_only=True)
    assert b"false start" not in out.getvalue()


def test_deep_nesting_hides_no_text(store):
    session = store.session("s")
    session.extend([f"{mark * n}word{n}." for mark in ("> ", "- ") for n in range(30)])
    export_html(session, out := io.BytesIO(), branch_only=True)
    assert [out.getvalue().count(b"word%d." % n) for n in range(30)] == [2] * 30


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
BLOCK = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "image", "thinking", "toolCall", "other"])},
    optional=dict.fromkeys(
        ["id", "name", "text", "thinking", "arguments", "data", "mimeType"], JSON
    ),
)
MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(
            ["user", "assistant", "toolResult", "system", "bashExecution", "odd"]
        )
    },
    optional={"content": st.lists(BLOCK | JSON, max_size=3) | JSON}
    | dict.fromkeys(["toolCallId", "toolName", "timestamp", "usage", "command", "output"], JSON),
)


@pytest.mark.parametrize("location", ["files"], indirect=True)
@settings(max_examples=200)
@given(message=MESSAGE)
def test_any_message_that_can_be_stored_can_be_shown(store, message):
    session = store.session()
    try:
        session.append(message)
    except perdure.InvalidValueError:
        reject()
    export_html(session, out := io.BytesIO())
    assert out.getvalue().count(b"<article") == 1


def test_refusals(store):
    with pytest.raises(perdure.NotFoundError):
        export_html(store.session("absent"), out := io.BytesIO())
    assert not out.getvalue()
    with pytest.raises(perdure.InvalidValueError, match="wb"):
        export_html(store.session("absent"), io.StringIO())
    with pytest.raises(perdure.InvalidValueError, match="session"):
        export_html("absent", out)
