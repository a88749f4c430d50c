"""Each button, pressed in a real browser, has its effect in the store."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import perdure
from perdure.store.repair import repair
from perdure.testing import call, say, script
from tests.support.agents import results
from tests.viewer import showcase

on_files = pytest.mark.parametrize("location", ["files"], indirect=True)


def press(page, label, text=None, answer="."):
    ask = page.locator(".ask", has=page.get_by_text(f"{label}…", exact=True)).first
    if ask.get_attribute("open") is None:
        ask.locator("summary").click()
    if text is not None:
        ask.locator("textarea").fill(text)
    page.evaluate("document.getElementById('toast').textContent = ''")
    ask.get_by_role("button", name=label, exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text(answer)


def test_approve(store, url, page):
    session = showcase.waiting_for_approval(store)
    page.goto(url)
    expect(page.locator(".need")).to_contain_text("Damaged in transit")
    expect(page.locator("#count")).to_have_text("1")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".need")).to_contain_text("run its script again")
    assert showcase.support.resume(session).status == "completed"
    assert results(session)[-1].text == "Paid."
    expect(page.locator("h1")).to_have_text("Nothing needs you")


@on_files
def test_steer_and_deny(store, url, page):
    session = showcase.waiting_for_approval(store)
    page.goto(f"{url}session?id={session.id}")
    press(page, "Steer", " ", "Type a message first")
    press(page, "Steer", "Offer a voucher.\n请用欧元")
    expect(page.locator(".queued")).to_contain_text("Offer a voucher.")
    press(page, "Deny", "Too much")
    showcase.support.resume(session)
    assert "Too much" in results(session)[-1].text
    assert "Offer a voucher.\n请用欧元" in [message.text for message in session.messages()]


@on_files
def test_abort(store, url, page):
    session = showcase.waiting_for_approval(store)
    page.goto(f"{url}session?id={session.id}")
    press(page, "Abort")
    expect(page.locator(".notice")).to_contain_text("asked to stop")
    assert showcase.support.resume(session).status == "aborted"


@on_files
def test_resolve_a_call(store, url, page):
    showcase.killed_in_a_tool(store)
    page.goto(url)
    press(page, "Resolve", "Booked for Monday.")
    session = store.session("ticket-4819")
    perdure.Agent(script(say("Done.")), tools=[showcase.book_courier]).resume(session)
    assert results(session)[-1].text == "Booked for Monday."


@on_files
def test_a_sub_agent_is_approved_from_its_parent(store, url, page):
    payer = script(call("refund", order=1, dollars=2, reason="late"), say("Paid."))
    clerk = perdure.Agent(payer, tools=[showcase.refund])
    model = script(call("clerk", prompt="Go"), say("Done."))
    boss = perdure.Agent(model, tools=[clerk.as_tool("clerk", "Refunds.")])
    assert boss.run(store.session("s"), "Refund").status == "waiting"
    page.goto(f"{url}session?id=s")
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("Approved")
    assert boss.resume(store.session("s")).text == "Done."


@on_files
def test_forms_work_without_the_script_and_a_stale_one_is_refused(store, url, new_page):
    session, page = showcase.waiting_for_approval(store), new_page(java_script_enabled=False)
    page.goto(url)
    session.deny(session.pending()[0].id, by="ada")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#error")).to_contain_text("ada chose to deny")
    page.goto(f"{url}session?id={session.id}")
    page.get_by_text("Steer…").click()
    page.locator("textarea").fill("Hello")
    page.get_by_role("button", name="Steer", exact=True).click()
    expect(page.locator(".queued")).to_contain_text("Hello")


@on_files
@pytest.mark.parametrize(
    ("label", "text", "result"),
    [
        ("Resolve", "receipt 1", "receipt 1"),
        ("Resolve", '"7"', "7"),
        ("Run again", None, "receipt 2"),
    ],
)
def test_resolve_a_step(store, url, page, label, text, result):
    run = showcase.blocked_run(store)
    page.goto(url)
    press(page, "Resolve", '{"paid": ', "begins like JSON")
    assert run.status == "blocked"
    press(page, label, text, "Resolved")
    assert store.resume(run.id) == result


def test_fail_retry_and_cancel_a_run(store, url, page):
    run = showcase.blocked_run(store)
    page.goto(f"{url}run?id={run.id}")
    press(page, "Fail step", "Declined")
    with pytest.raises(perdure.ToolError, match="Declined"):
        store.run(showcase.renew_plan, "ada", id=run.id)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("h1 .badge")).to_have_text("queued")
    press(page, "Cancel run")
    assert run.status == "aborted"


@perdure.workflow
def pay_back() -> str:
    model = script(call("refund", order=1, dollars=2, reason="late"), say("Paid."))
    return perdure.Agent(model, tools=[showcase.refund]).run(None, "Refund").text


@on_files
def test_an_agent_is_approved_from_its_run(store, url, page):
    run = store.submit(pay_back)
    store.worker(pay_back).run(until_idle=True)
    page.goto(f"{url}run?id={run.id}")
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("Approved")
    assert store.resume(run.id) == "Paid."


@on_files
def test_accept_the_losses_of_a_repair(store, location, url, page):
    showcase.board(store)
    file = Path(location, "state", "job-board.jsonl")
    file.write_bytes(file.read_bytes().replace(b'{"type":"change","version":1', b"#" * 28))
    repair(store, "job-board")
    page.goto(url)
    press(page, "Accept the losses")
    expect(page.locator("h1")).to_have_text("Nothing needs you")


@perdure.workflow
def review() -> dict:
    return perdure.wait("verdict")


@on_files
def test_signal(store, url, page):
    run = store.submit(review)
    store.worker(review).run(until_idle=True)
    page.goto(url)
    press(page, "Signal", '{"publish": true}')
    assert store.resume(run.id) == {"publish": True}
