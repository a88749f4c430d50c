"""Agents look into each region, a person approves the draft, and the report is sent once.

    python examples/report_workflow.py            # drafts the report, then waits
    perdure run signal weekly-report approved     # in another terminal

Kill it whenever you like and start it again: no region is looked into twice, and no second report
goes out. The model is scripted, so it needs no key. A string such as "anthropic:MODEL" in place of
`scripted` makes it real.
"""

from pathlib import Path

import perdure
from perdure.testing import call, say

SALES = {"north": 120, "south": 95, "west": 143}
OUTBOX = Path("outbox")


@perdure.tool(replay="safe")
def units_sold(region: str) -> int:
    """How many units a region sold this week."""
    return SALES[region]


def scripted(request):
    region = request.messages[0].text.split()[-1]
    if request.messages[-1].role == "user":
        return call("units_sold", region=region)
    return say(f"The {region} sold {request.messages[-1].text} units.")


analyst = perdure.Agent(scripted, tools=[units_sold], name="analyst")


def look_into(region: str) -> str:
    return analyst.run(None, f"Write one line on sales in the {region}").text


def already_sent(key: str) -> str | None:
    letter = OUTBOX / f"{key}.txt"
    return str(letter) if letter.exists() else None


@perdure.step(recover=already_sent)
def send(report: str) -> str:
    OUTBOX.mkdir(exist_ok=True)
    draft = OUTBOX / "draft"
    draft.write_text(report)
    return str(draft.replace(OUTBOX / f"{perdure.current().key}.txt"))


@perdure.workflow(budget=perdure.Budget(tokens=100_000))
def weekly_report(regions: list[str]) -> str:
    report = "\n".join(perdure.map(look_into, regions, limit=4))
    print(f"{report}\n\nTo send this: perdure run signal weekly-report approved", flush=True)
    try:
        perdure.wait("approved", timeout=86_400)
    except TimeoutError:
        return "Not sent: nobody approved it within a day."
    return f"Sent as {send(report)}"


if __name__ == "__main__":
    with perdure.open() as store:
        print(store.run(weekly_report, sorted(SALES), id="weekly-report"))
