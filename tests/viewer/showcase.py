"""A believable store, made by real agents and workflows, some of them really killed."""

import time
from base64 import b64decode
from contextlib import suppress

import perdure
from perdure import Message
from perdure.testing import call, say, script
from tests.support.agents import die, killed

DOT = perdure.image(b64decode("R0lGODlhAQABAIAAAP8AAP///ywAAAAAAQABAAACAkQBADs="), "image/gif")

ANSWER = """\
Order **7714** arrived on 28 December, and the carrier logged damage to the box.

| Item | Paid | Condition |
| --- | ---: | --- |
| Cast-iron teapot | $184.00 | cracked lid |
| Four cups | $56.00 | intact |

I can send a new teapot, or refund it. Which would you like?"""


def reply(*parts, tokens):
    blocks = [
        block
        for part in parts
        for block in (part.__plain__()["content"] if isinstance(part, Message) else [part])
    ]
    stop = "toolUse" if blocks[-1]["type"] == "toolCall" else "stop"
    usage = {"input": tokens - 90, "output": 90, "totalTokens": tokens}
    usage["cost"] = {"total": tokens * 4.1e-6}
    fields = {"stopReason": stop, "usage": usage, "provider": "test", "model": "support-model"}
    return Message({"role": "assistant", "content": blocks, **fields})


def thinking(text):
    return {"type": "thinking", "thinking": text}


@perdure.tool(replay="safe")
def look_up(order: int) -> str:
    return "Teapot $184.00, cups $56.00. Delivered 28 Dec. Carrier note: box crushed."


@perdure.tool(approval=True)
def refund(order: int, dollars: float, reason: str) -> str:
    return "Paid."


@perdure.tool
def book_courier(address: str) -> str:
    die()


support = perdure.Agent(
    script(
        reply(
            thinking("I should check the delivery first."), call("look_up", order=7714), tokens=1840
        ),
        reply(say(ANSWER), tokens=2610),
        reply(call("refund", order=7714, dollars=184, reason="Damaged in transit"), tokens=3120),
        reply(say("Done: **$184** is on its way back to you."), tokens=3300),
    ),
    tools=[look_up, refund],
)


def waiting_for_approval(store):
    session = store.session("ticket-4821")
    support.run(session, "My teapot came with a cracked lid. It was order 7714.")
    fork = session.branch()[-1].id
    support.run(session, "Could you send only a new lid?")
    session.abort()
    support.resume(session)
    session.move(fork)
    support.run(session, "A refund for the teapot, please. I'll keep the cups.")
    session.rename("Cracked teapot, order 7714")
    return session


def killed_in_a_tool(store):
    model = script(reply(call("book_courier", address="12 Mill Lane, Leeds"), tokens=2200))
    agent = perdure.Agent(model, tools=[book_courier])
    killed(lambda: agent.run(store.session("ticket-4819"), "Please collect my return on Monday."))


fatal, flaky = set(), {"prices"}


@perdure.step(replay="safe", retries=2, backoff=0.05)
def fetch(source: str) -> str:
    time.sleep(0.02 * len(source))
    if source in flaky:
        flaky.clear()
        raise TimeoutError("no answer")
    return f"{source}: 120 rows"


@perdure.step(recover=lambda key: "sent")
def send_report(text: str) -> str:
    return die() if fatal else "sent"


@perdure.workflow
def weekly_report(sources: list[str]) -> str:
    pages = perdure.map(fetch, sources)
    for n, page in enumerate(pages):
        analyst = perdure.Agent(script(reply(say("Up 4%."), tokens=5200 + 1900 * n)))
        analyst.run(None, f"Summarise {page}")
    perdure.sleep(0.1)
    return send_report("Sales are up 4%.")


@perdure.step
def charge_card(customer: str, dollars: int) -> str:
    return die() if fatal else "receipt 2"


@perdure.workflow
def renew_plan(customer: str) -> str:
    return charge_card(customer, 49)


def killed_once(store, workflow, *args, id):
    killed(lambda: (fatal.add(True), store.run(workflow, *args, id=id)))
    with suppress(perdure.UnknownOutcomeError):
        store.run(workflow, *args, id=id)
    return store.get_run(id)


def resumed_run(store):
    return killed_once(store, weekly_report, ["orders", "prices", "returns"], id="report-week-53")


def blocked_run(store):
    return killed_once(store, renew_plan, "ada", id="renewal-2207")


def board(store):
    state = store.state("job-board", {"open": 0, "jobs": {}}, histories=["jobs/*/history"])
    with state.transaction() as draft:
        draft["open"] = 1
        draft["jobs"]["j1"] = {"owner": None, "history": [{"event": "posted"}]}
    with state.transaction() as draft:
        draft["open"] = 0
        draft["jobs"]["j1"]["owner"] = "worker-2"
        draft["jobs"]["j1"]["history"].append({"event": "claimed"})
    return state


def fill(store):
    for make in (resumed_run, blocked_run, killed_in_a_tool, board, waiting_for_approval):
        make(store)
