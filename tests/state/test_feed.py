import asyncio
import queue

import pytest

from perdure import Difference, NotFoundError


def put(state, **fields):
    with state.transaction() as draft:
        draft.update(fields)


def test_listeners_hear_each_commit_once_whoever_made_it(board, reopen, caplog):
    heard = queue.Queue()
    stop_failing = board.subscribe(lambda change: 1 / 0)
    stop = board.subscribe(heard.put)
    put(board, n=1)
    put(board, n=1)
    other = reopen("board")
    other.execute("c", None, lambda draft, _: draft["jobs"]["a"]["history"].append(1))
    put(other, n=2, **{"a/b": 1})
    changes = [heard.get(timeout=30) for _ in range(3)]
    assert [(c.version, c.paths, c.command) for c in changes] == [
        (1, ("n",), None),
        (2, ("jobs/a/history",), "c"),
        (3, ("n", "a~1b"), None),
    ]
    assert board.changes() == changes and board.changes(after=1, limit=1) == changes[1:2]
    stop()
    stop_failing()
    put(board, n=3)
    assert heard.empty() and caplog.text.count("ZeroDivisionError") == 3


def test_the_feed_goes_on_across_pruning_and_deletion(board):
    put(board, n=1)
    heard = queue.Queue()
    stop = board.subscribe(lambda change: heard.put((change.version, change.paths)))
    for action, expected in [
        (lambda: (board.prune(), put(board, n=2)), (2, ("n",))),
        (board.delete, (0, ("",))),
        (lambda: put(board, n=7), (1, ("n",))),
    ]:
        action()
        assert heard.get(timeout=30) == expected
    stop()
    assert heard.empty()


def test_a_listener_that_fell_behind_a_pruning_is_told_to_read_everything(board):
    heard, go_on = queue.Queue(), queue.Queue()
    stop = board.subscribe(lambda change: (heard.put(change), go_on.get()))
    put(board, n=1)
    heard.get(timeout=30)
    for number in (2, 3, 4):
        put(board, n=number)
    board.prune(keep=2)
    for _ in range(3):
        go_on.put(None)
    stop()
    assert [(c.version, c.paths) for c in heard.queue] == [(3, ("",)), (4, ("n",))]


def test_a_listener_may_write_and_may_stop_itself(board):
    done = queue.Queue()

    def listener(change):
        stop()
        put(board, seen=change.version)
        done.put(change.version)

    stop = board.subscribe(listener)
    put(board, n=1)
    assert done.get(timeout=30) == 1
    stop()
    assert board.read()["seen"] == 1 and done.empty()


def test_an_async_listener_runs_on_the_callers_loop(board):
    async def main():
        heard = asyncio.Queue()
        stop = await board.asubscribe(heard.put)
        async with board.atransaction() as draft:
            draft["n"] = 1
        change = await asyncio.wait_for(heard.get(), 30)
        stop()
        return await board.aread(change.version)

    assert asyncio.run(main())["n"] == 1


def test_diff_gives_the_values_before_and_after(board):
    put(board, list=[1], gone=True)
    with board.transaction() as draft:
        draft["n"] = 5
        draft["list"].append(2)
        draft["jobs"]["a"]["history"].append("x")
        draft["sources"]["s"] = {"page": 1}
        del draft["gone"]
    assert sorted(board.diff(2), key=lambda difference: difference.path) == [
        Difference("gone", "removed", True),
        Difference("jobs/a/history", "appended", None, ["x"]),
        Difference("list", "appended", None, [2]),
        Difference("n", "changed", 0, 5),
        Difference("sources/s", "added", None, {"page": 1}),
    ]
    assert [difference.path for difference in board.diff(0)] == ["n", "jobs", "sources"]
    for version in (3, -1):
        for use in (board.diff, board.read):
            with pytest.raises(NotFoundError, match="versions 0 to 2"):
                use(version)
