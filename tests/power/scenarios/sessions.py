"""Sessions, through the public API."""

import json
from pathlib import Path

from perdure import to_plain
from perdure.formats import import_file
from perdure.store import Store
from perdure.store.repair import repair
from tests.power.explorer import Scenario
from tests.support.folder import files_in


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


class Erasure(Scenario):
    """The session is whole throughout, and once the erasure returns no file holds the text."""

    def run(self, log, world):
        store = Store(log)
        session = store.session("chat")
        if not texts(session):
            session.extend(["SECRET", "two", "three", "four"])
        world.append("written")
        store.sessions()
        session.erase(session.entries()[0].id)
        world.append("erased")

    def check(self, log, world):
        found = texts(Store(log).session("chat"))
        if "written" in world:
            assert found[1:] == ["two", "three", "four"]
        if "erased" in world:
            assert not any(b"SECRET" in file.read_bytes() for file in files_in(log.root))


class Import(Scenario):
    """An import appears whole or not at all, and can be run again."""

    SAMPLE = Path(__file__).parents[2] / "samples" / "sessions" / "v3-linear.jsonl"

    def run(self, log, world):
        import_file(Store(log), self.SAMPLE, id="old")
        world.append("imported")

    def check(self, log, world):
        found = to_plain(Store(log).session("old").context())
        if found or world:
            expected = self.SAMPLE.with_suffix(".expected.json").read_bytes()
            assert found == json.loads(expected)["messages"]


class Repair(Scenario):
    """Whenever the damaged original has left its place, it is kept beside the repaired log."""

    def run(self, log, world):
        store, path = Store(log), Path(log.path("sessions", "chat.jsonl"))
        if not world:
            for text in ("one", "two", "three"):
                store.session("chat").append(text, id=text)
            header, first, *rest = path.read_bytes().splitlines(keepends=True)
            world.append(b"".join([header, first, b"<<<<<<< HEAD\n", *rest]))
            with log.disk.unwatched():
                log.disk.write_file(str(path), world[:1], sync=True)
        repair(store, "chat")
        world.append("repaired")

    def check(self, log, world):
        if world:
            assert any(file.read_bytes() == world[0] for file in files_in(log.root))
            is_mended = Path(log.path("sessions", "chat.jsonl")).read_bytes() != world[0]
            if is_mended or "repaired" in world:
                assert texts(Store(log).session("chat")) == ["one", "two", "three"]
