"""Sessions, through the public API."""

from perdure.store import Store
from tests.power.explorer import Scenario


def texts(session):
    return [message.text for message in session.messages()]


class Conversation(Scenario):
    """Messages are added singly and together, forked, and compacted."""

    LONG = "x" * 600
    STAGES = ([], ["one"], ["one", "two", LONG, "four"], ["one", "two", LONG, "four", "five"])

    def run(self, log, world):
        store = Store(log)
        session = store.session("chat")
        session.append("one", id="m1")
        world.append(1)
        if len(session.messages()) == 1:
            session.extend(["two", self.LONG, "four"])
        world.append(2)
        if not texts(store.session("fork")):
            session.fork("fork")
        world.append("forked")
        session.append("five", id="m5")
        world.append(3)
        if len(session.context()) == 5:
            session.compact("so far", keep_from="m5")
        world.append("compacted")

    def check(self, log, world):
        store = Store(log)
        session = store.session("chat")
        found = [text for text in texts(session) if "so far" not in text]
        assert self.STAGES.index(found) >= max((n for n in world if type(n) is int), default=0)
        assert texts(store.session("fork")) in [self.STAGES[2], []][: 2 - ("forked" in world)]
        if "compacted" in world:
            assert len(session.context()) == 2
