"""The log itself, with a kind of stream made for tests."""

from contextlib import closing, suppress

from perdure.errors import BusyError
from perdure.log import Query
from perdure.log.files import FileLog
from tests.power.explorer import Scenario
from tests.support.folder import NOTES, add, file_of, files_in, read, texts


class Appends(Scenario):
    """Commits small and large to two streams, one of which falls due and finishes."""

    COMMITS = (
        ("a", ["a0", "a1"], None),
        ("a", ["a2"], 5),
        ("B/b", ["b0"], 7),
        ("a", ["a3" + "x" * 700, "a4", "a5" + "y" * 600], 5),
        ("a", ["a6"], None),
    )

    def run(self, log, world):
        for number, (id, notes, due) in enumerate(self.COMMITS):
            if not read(log, id).find(notes[0][:40]):
                add(log, *notes, id=id, due=due)
            world.append(number)  # to have read a commit is also to rely on it

    def check(self, log, world):
        counts, due_times = {}, {}
        for id in ("a", "B/b"):
            found, expected = texts(log, id), []
            for number, (owner, notes, due) in enumerate(self.COMMITS):
                if owner == id and (number in world or notes[0] in found):
                    world.append(number)
                    expected += notes
                    counts[id], due_times[id] = len(expected), due
            assert found == expected
        if log.in_doubt:  # such a stream is rightly listed as damaged
            return
        with log.disk.unwatched():
            assert {s.id: s.details["count"] for s in log.summaries(NOTES, Query())} == counts
            assert {s.id: s.due for s in log.due(NOTES, 9)} == {
                id: due for id, due in due_times.items() if due
            }


class Due(Scenario):
    """A worker that outlives the writer is never left without a stream that is due."""

    def run(self, log, world):
        worker, disk = FileLog(log.root, log.disk), log.disk

        def look(call, path):
            with disk.unwatched():
                due = [each.id for each in worker.due(NOTES, 9)]
                assert due == ["a"] * (read(worker).fold.due() is not None)

        with closing(worker), disk.meanwhile(look):
            for number, due in enumerate([1, None, 2, 3, None]):
                if not read(log).find(str(number)):
                    add(log, str(number), due=due)
                world.append(str(number))

    def check(self, log, world):
        assert set(world) <= set(texts(log))


class Rivals(Scenario):
    """Another process tries to commit between any two steps of a commit."""

    def run(self, log, world):
        rival = FileLog(log.root, log.disk)

        def intrude(call, path):
            if path.endswith(".jsonl") and call == "write":
                with log.disk.unwatched(), suppress(BusyError):
                    add(rival, text := f"rival {len(world)}")
                    world.append(text)

        with closing(rival), log.disk.meanwhile(intrude):
            for text in "abc":
                if not read(log).find(text):
                    add(log, text)
                world.append(text)

    def check(self, log, world):
        found = texts(log)
        assert set(world) <= set(found)
        assert len(set(found)) == len(found)


class Tears(Scenario):
    """Once a tear was seen, no crash hides it, and its bytes are kept."""

    JUNK = b'{"kind":"note","text":"cut' + b"x" * 600

    def run(self, log, world):
        if not read(log).position:
            add(log, "a")
        if "torn" not in world and not read(log).position.torn:
            with log.disk.unwatched():
                # The tear took the newline before it, too.
                data = file_of(log).read_bytes().rstrip() + b"\0" + self.JUNK
                log.disk.write_file(str(file_of(log)), [data], sync=True)
            world.append("torn")
        if not read(log).find("b"):
            add(log, "b")

    def check(self, log, world):
        view = read(log)
        if "torn" in world:
            assert view.position.torn or view.fold.tears
            assert any(self.JUNK in file.read_bytes() for file in files_in(log.root))


class Rewrites(Scenario):
    """A stream is repaired, erased in part and deleted, and is whole at every step."""

    STAGES = ([], ["SECRET", "b", "c", "d"], ["SECRET", "b"], ["clean"], [])

    def run(self, log, world):
        journal = log.journal(NOTES, "a")
        for stage in range(self.stage(log, world) + 1, len(self.STAGES)):
            records = [
                {"kind": "note", "text": text, "status": text} for text in self.STAGES[stage]
            ]
            if stage == 1:
                journal.create({}, records)
            elif records:
                journal.replace(journal.stream.stamp(), {}, records, keep=stage == 2)
            else:
                world.append("deleting")
                journal.delete(journal.stream.stamp())
            world.append(stage)
            log.summaries(NOTES, Query())

    def stage(self, log, world):
        found = texts(log)
        if not found and "deleting" in world and log.stream(NOTES, "a").stamp() is None:
            world.append(4)  # a repeated delete would now return
        return self.STAGES.index(found) if found or "deleting" not in world else 4

    def check(self, log, world):
        stage = self.stage(log, world)
        assert stage >= max((each for each in world if each != "deleting"), default=0)
        if 3 in world:
            assert not any(b"SECRET" in file.read_bytes() for file in files_in(log.root))
