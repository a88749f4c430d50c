import io

import pytest

from perdure import InvalidValueError


@pytest.mark.parametrize("listing", ["states", "runs"])
def test_listings_refuse_the_same_arguments_on_every_back_end(store, listing):
    store.import_state("s", {})
    listed = getattr(store, listing)
    wrong = [("prefix", None), ("limit", 2.0), ("limit", -1), ("limit", True)]
    if listing == "runs":
        wrong += [("after", "r"), ("workflow", print), ("parent", 1)]
    for name, value in wrong:
        with pytest.raises(InvalidValueError, match=name):
            listed(**{name: value})
    assert listed(limit=10**30) == listed() and listed(limit=0) == []


def test_a_state_names_the_argument_that_is_wrong(board):
    board.execute("c", None, lambda draft, _: draft.update(n=1))
    for name, call in [
        ("after", lambda: board.changes(None)),
        ("limit", lambda: board.changes(limit=-1)),
        ("limit", lambda: board.changes(limit=2.0)),
        ("version", lambda: board.diff("1")),
        ("binary file", lambda: board.export_to(io.StringIO())),
        ("binary file", lambda: board.export_to(None)),
    ]:
        with pytest.raises(InvalidValueError, match=name):
            call()
    assert len(board.changes(limit=10**30)) == 1 and board.changes(limit=0) == []
