"""Agents, through the public API."""

import perdure
from perdure.store import Store
from perdure.testing import call, say
from tests.power.explorer import Scenario


@perdure.tool(replay="safe")
def look_up(order: str) -> str:
    """Find an order."""
    return "found " + "x" * 600


@perdure.tool
def refund(order: str) -> str:
    """Pay an order back."""
    perdure.current().deps.append(("refunded", order))
    return "refunded"


class Refund(Scenario):
    """A model that insists on its refund gets it once. A person decides when that is in doubt."""

    def run(self, log, world):
        def model(request):
            results = [each.text for each in request.messages if each.role == "toolResult"]
            world.append(("seen", *(each.text for each in request.messages)))
            if "refunded" in results:
                return say("Done.")
            has_looked = any(text.startswith("found") for text in results)
            return call("refund" if has_looked else "look_up", order="7")

        session, agent = Store(log).session("ticket"), perdure.Agent(model, tools=[look_up, refund])
        result = agent.run(session, "Refund order 7", id="m1", deps=world)
        for _ in range(3):
            for waiting in result.pending:
                if ("refunded", "7") in world:
                    session.resolve(waiting.id, "refunded")
                else:
                    session.approve(waiting.id)
            if result.status == "waiting":
                result = agent.resume(session, deps=world)
        assert (result.status, result.text) == ("completed", "Done.")
        world.append(("seen", *(each.text for each in session.context())))

    def check(self, log, world):
        assert world.count(("refunded", "7")) <= 1
        stored = [each.text for each in Store(log).session("ticket").context()]
        for kind, *texts in world:
            if kind == "seen":
                assert stored[: len(texts)] == texts

    def check_finished(self, log, world):
        messages = Store(log).session("ticket").messages()
        calls = sorted(each.id for message in messages for each in message.tool_calls)
        results = [perdure.to_plain(each) for each in messages if each.role == "toolResult"]
        assert calls == sorted(each["toolCallId"] for each in results)
        assert ("refunded", "7") in world
