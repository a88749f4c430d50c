"""What the journal adds to either back end."""

import msgspec
import pytest

import perdure
from perdure.log import Kind, journal
from perdure.log.layout import mark_of
from tests.support.notes import NOTES, Notes, write


def test_a_checkpoint_of_an_earlier_release_is_not_given_defaults(location):
    class Later(Notes):
        letters: int = 0

        def apply(self, record):
            super().apply(record)
            self.letters += len(record["text"])

    with perdure.open(location) as store:
        view = write(store.log, "a", *[{"text": "abc"}] * journal.TAIL_RECORDS)
        assert view.stream.load_checkpoint()
    with perdure.open(location) as store:
        fold = store.log.journal(Kind("notes", Later, NOTES.keys), "a").read().fold
    assert fold.letters == 3 * journal.TAIL_RECORDS


def test_the_mark_follows_nested_fields_and_the_revision():
    def mark(fields, revision=1):
        inner = dict[str, list[msgspec.defstruct("Inner", fields) | None]]
        options = {"bases": (Notes,), "namespace": {"REVISION": revision}}
        return mark_of(msgspec.defstruct("Outer", [("inner", inner, {})], **options))

    one = [("a", int)]
    assert mark(one) == mark(one)
    assert len({mark(one), mark([("a", str)]), mark([*one, ("b", int)]), mark(one, 2)}) == 4


@pytest.mark.parametrize("count", [100, 2000])
def test_a_draft_finds_the_newest_record_without_scanning_its_keys(tmp_path, count):
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    def decide(draft):
        for n in range(count):
            assert draft.find(Counted(n)) is None
            record = draft.add({"keys": [str(n), "any"]})
            assert draft.find(Counted(n)) is draft.find("any") is record

    with perdure.open(tmp_path) as store:
        store.log.journal(NOTES, "a").commit(decide)
    assert Counted.comparisons <= 2 * count
