"""Writing, reading and listing conversations."""

import asyncio
import json
import os
import tracemalloc
from contextlib import closing
from functools import cache
from itertools import count

import perdure
from benchmarks import inputs, peers


def _addressed(n, shape, apart):
    """Messages with their sessions' ids: one for all, or if `apart` one each."""
    return [(f"chat-{i * apart}", each) for i, each in enumerate(inputs.messages(n, shape))]


def append(trial, n, shape="usual", apart=False, is_async=False):
    items = _addressed(n, shape, apart)
    with trial.new_store() as store:
        session = cache(store.session)

        async def awaited(item):
            await session(item[0]).aappend(item[1])

        trial.each(awaited if is_async else lambda item: session(item[0]).append(item[1]), items)
        assert sum(each.messages for each in store.sessions(prefix="chat")) == n


def append_bare(trial, n):
    fd = os.open(trial.file, os.O_WRONLY | os.O_CREAT)

    def write(message):
        os.write(fd, json.dumps(message).encode() + b"\n")
        os.fdatasync(fd)

    trial.each(write, inputs.messages(n))
    assert len(list(inputs.lines_of(trial.file))) == n


def append_langgraph(trial, n, shape="usual", apart=False):
    """Its best case: a checkpoint holds only the new message."""
    from langgraph.checkpoint.base import empty_checkpoint

    versions = count(1)

    def put(item):
        changed = {"messages": next(versions)}
        content = {"channel_values": {"messages": [item[1]]}, "channel_versions": changed}
        thread = {"configurable": {"thread_id": item[0], "checkpoint_ns": ""}}
        saver.put(thread, empty_checkpoint() | content, {}, changed)

    with peers.checkpointer(trial) as saver:
        trial.each(put, _addressed(n, shape, apart))
        assert sum(len(each.checkpoint["channel_values"]) for each in saver.list(None)) == n


def seed(trial, n, shape="usual", compacted=False):
    items = inputs.messages(n, shape)
    with perdure.open(trial.location) as store:
        session = store.session("chat")
        for start in range(0, n, 50):
            session.extend(items[start : start + 50])
        if compacted:
            kept = session.branch(newest_first=True, limit=20)
            session.compact("What came before.", keep_from=kept[-1].id)


def seed_openai(trial, n):
    from agents import SQLiteSession

    with closing(SQLiteSession("chat", trial.file)) as session:
        asyncio.run(session.add_items(inputs.messages(n)))


def seed_eventsourcing(trial, n):
    app, log = peers.eventsourcing(trial)()
    app.save(*(log.trigger_event(i, **each) for i, each in enumerate(inputs.messages(n), 1)))
    app.close()


def seed_langgraph(trial, n, shape="usual"):
    """Its best case: plain dicts, in a single checkpoint."""
    with peers.checkpointer(trial) as saver:
        graph = peers.graph("dicts").compile(saver)
        graph.update_state(peers.THREAD, {"messages": inputs.messages(n, shape)}, as_node="think")


def _import_back_end(trial):
    if trial.given.url:
        import perdure.log.postgres as _  # noqa: F401


def read(trial, n, last=None, is_async=False):
    _import_back_end(trial)

    def session():
        return perdure.open(trial.given.location).session("chat")

    async def awaited():
        return await session().amessages(last=last)

    found = trial.once(awaited if is_async else lambda: session().messages(last=last))
    assert len(found) == min(n, last or n) and found[-1].role


def read_openai(trial, n, last=None):
    from agents import SQLiteSession

    async def load():
        return await SQLiteSession("chat", trial.given.file).get_items(last)

    assert len(trial.once(load)) == min(n, last or n)


def read_eventsourcing(trial, n, last=None):
    connect = peers.eventsourcing(trial.given)
    with trial.timed():
        _app, log = connect()
        found = list(log.get(desc=bool(last), limit=last))
    assert len(found) == min(n, last or n)


def read_langgraph(trial, n):
    graph, opening = peers.graph("dicts").compile(), peers.checkpointer(trial.given)
    trial.start()
    with opening as graph.checkpointer:
        found = graph.get_state(peers.THREAD).values["messages"]
        trial.stop()
    assert len(found) == n


def context(trial, n, traced=False):
    """Tracing slows it, so memory has a run of its own."""
    if traced:
        tracemalloc.start()
    with trial.timed():
        found = perdure.open(trial.given.location).session("chat").context()
    trial.figures["allocated"] = tracemalloc.get_traced_memory()[1]
    assert len(found) == 1 + min(n, 20) and found[0].text == "What came before."


def seed_many(trial, n):
    with perdure.open(trial.location) as store:
        for id, message in _addressed(n, "usual", apart=True):
            store.session(id).append(message)


def listing(trial, n):
    """The first listing may build an index, which the median then leaves out."""
    assert len(trial.once(lambda: perdure.open(trial.given.location).sessions())) == n


def listing_bare(trial, n):
    with trial.timed():
        files = os.scandir(f"{trial.given.location}/sessions")
        found = [file.stat() for file in files if file.name.endswith(".jsonl")]
    assert len(found) == n


def branch_out(trial, n):
    """Give one question `n` answers, each on a branch of its own."""
    with trial.new_store() as store:
        session = store.session("chat")
        question = session.append("Which one?")

        def answer(message):
            session.move(question.id)
            session.append(message)

        trial.each(answer, inputs.messages(n))
        assert len(session.tree()[question.id]) == n


def tree(trial, n):
    _import_back_end(trial)
    found = trial.once(lambda: perdure.open(trial.given.location).session("chat").tree())
    assert len(found[found[None][0].id]) == n
