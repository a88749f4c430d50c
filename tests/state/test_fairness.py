"""A writer gets its turn, however busy the others are."""

import asyncio
import multiprocessing
import time
from contextlib import ExitStack

import pytest

import perdure
from perdure.state import turn
from tests.support.patience import until


def hog(location):
    board = perdure.open(location).state("board", {"n": 0})
    while True:
        with board.transaction() as draft:
            draft["n"] += 1
            time.sleep(0.15)


def test_a_process_that_writes_back_to_back_lets_another_in(location, reopen):
    process = multiprocessing.get_context("spawn").Process(target=hog, args=(location,))
    board, overtaken = reopen("board"), []
    with ExitStack() as stack:
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        for _ in range(5):
            before = board.read().get("n", 0)
            until(lambda before=before: board.read().get("n", 0) > before)
            with board.transaction() as draft:
                overtaken.append(draft["n"] - before - 1)
    assert sorted(overtaken)[2] <= 3  # the median, since a loaded machine may miss a turn


def test_a_frozen_process_that_is_next_in_line_stops_nobody(store, board, reopen):
    with reopen("board")._journal.stream.lease(turn.NEXT):
        for _ in range(4):
            with board.transaction(timeout=5) as draft:
                draft["n"] += 1
                time.sleep(2 * turn.WATCH_SECONDS)
    assert board.read()["n"] == 4


def test_a_writer_that_gives_up_leaves_the_line(board, reopen):
    stream = reopen("board")._journal.stream
    with stream.lease(turn.LEASE), pytest.raises(perdure.BusyError):
        board.execute("late", None, lambda *_: None, timeout=0.02)
    assert stream.lease(turn.NEXT)


def test_a_task_that_outlives_its_block_has_the_whole_budget(board, monkeypatch):
    monkeypatch.setattr(turn, "CHILD_PATIENCE_SECONDS", 0.5)

    async def bump(seconds):
        async with board.atransaction() as draft:
            draft["n"] += 1
            await asyncio.sleep(seconds)

    async def main():
        has_begun = asyncio.Event()

        async def rival():
            await has_begun.wait()
            await bump(1)

        other = asyncio.create_task(rival())
        async with board.atransaction():
            has_begun.set()
            await asyncio.sleep(0.1)
            child = asyncio.create_task(bump(0))
        await asyncio.gather(other, child)

    asyncio.run(main())
    assert board.read()["n"] == 2
