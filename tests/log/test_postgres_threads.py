"""Threads share connections, and their appends share transactions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import perdure
from perdure.errors import BusyError, StorageError
from perdure.log.postgres import batches, leases
from tests.support.notes import NOTES, texts, write
from tests.support.patience import until
from tests.support.postgres import Proxy

IDS = "abcd"


@pytest.fixture
def schema(request):
    return f"s{abs(hash(request.node.nodeid))}"


@pytest.fixture(params=["postgres", "pgbouncer"])
def proxy(request):
    with Proxy(request.getfixturevalue(request.param)) as running:
        yield running


@pytest.fixture
def log(proxy, schema):
    with perdure.open(proxy.new_store(schema=schema, lease_seconds=1000)) as store:
        for id in ("slow", *IDS):
            write(store.log, id, {"text": "one"})
        yield store.log


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as running:
        yield running


@pytest.fixture
def count_waiting(postgres, schema):
    waiting = "select from pg_stat_activity where wait_event_type = 'Lock' and query ~ %s"
    return lambda: len(postgres.sql(waiting, schema))


@pytest.fixture
def held_up(postgres, schema, log, pool, count_waiting):
    """A block during which an append to the stream "slow" waits for a lock."""

    @contextmanager
    def hold(lease=None):
        with postgres.connect() as blocker, blocker.transaction():
            blocker.execute(f"select from {schema}.streams where id = 'slow' for update")
            slow = pool.submit(write, log, "slow", {"text": "two"}, lease=lease)
            until(count_waiting)
            yield
        slow.result()

    return hold


@pytest.fixture
def batched(log, pool, held_up, monkeypatch):
    """Append to each of IDS in one batch, and return each error or None."""
    monkeypatch.setattr(batches, "PATIENCE_SECONDS", 30)

    def append(just_before=lambda: None, **leases):
        with held_up():
            sent = [pool.submit(write, log, id, {"text": id}, lease=leases.get(id)) for id in IDS]
            until(lambda: (batch := log._batches._forming) and len(batch.calls) == len(IDS))
            just_before()
        return [type(error) if (error := each.exception()) else None for each in sent]

    return append


def test_appends_that_are_ready_together_share_a_transaction(postgres, schema, log, batched):
    assert batched() == [None] * 4
    assert [texts(log, id) for id in IDS] == [["one", id] for id in IDS]
    transactions = f"select distinct xmin::text from {schema}.streams where id <> 'slow'"
    assert len(postgres.sql(transactions)) == 1


@pytest.mark.parametrize("when", ["before", "midway", "during", "after", "late"])
def test_a_cut_batch_takes_effect_once(proxy, log, batched, when):
    assert batched(lambda: proxy.cut("append", when)) == [None] * 4
    if when == "late":
        proxy.deliver()
    assert ([texts(log, id) for id in IDS], proxy.cuts) == ([["one", id] for id in IDS], 1)


def test_a_batch_in_doubt_is_not_repeated_on_a_rewritten_stream(postgres, schema, proxy, batched):
    def rewrite():
        journal = other.log.journal(NOTES, "b")
        journal.replace(journal.stream.stamp(), {}, list(journal.read().records()))

    with perdure.open(postgres.new_store(schema=schema)) as other:
        errors = batched(lambda: proxy.cut("append", "after", then=rewrite))
        assert (errors, texts(other.log, "b")) == ([None, StorageError, None, None], ["one", "b"])


def test_each_in_a_batch_is_fenced_by_itself(postgres, schema, log, batched):
    leases = {id: log.stream(NOTES, id).lease("drive") for id in IDS}
    postgres.sql(f"update {schema}.leases set length = interval '-1 day'")
    with perdure.open(postgres.new_store(schema=schema)) as other:
        assert other.log.stream(NOTES, "c").lease("drive")
        assert batched(**leases) == [None, None, BusyError, None]
    assert [len(texts(log, id)) for id in IDS] == [2, 2, 1, 2]


def test_an_error_in_a_batch_fails_only_its_own_append(postgres, schema, log, batched):
    stray_row = f"select number, seq + 1, 0, '' from {schema}.streams where id = 'b'"
    postgres.sql(f"insert into {schema}.lines {stray_row}")
    assert batched() == [None, StorageError, None, None]
    assert [texts(log, id) for id in "acd"] == [["one", id] for id in "acd"]


def test_an_append_that_is_held_up_does_not_hold_up_later_ones(log, pool, held_up):
    with held_up():
        assert pool.submit(write, log, "a", {"text": "two"}).result(30).seq == 2


def test_a_takeover_waits_for_a_write_in_progress_and_a_renewal_does_not(
    postgres, schema, log, pool, held_up, count_waiting
):
    def take_over():
        assert other.log.stream(NOTES, "slow").lease("drive").fence > lease.fence
        return texts(other.log, "slow")

    lease = log.stream(NOTES, "slow").lease("drive")
    with perdure.open(postgres.new_store(schema=schema)) as other:
        with held_up(lease):
            expire = f"update {schema}.leases set renewed = now(), length = interval '-1 day'"
            postgres.sql(f"set lock_timeout = '20s'; {expire}")
            seen = pool.submit(take_over)
            until(lambda: count_waiting() == 2 or seen.done())
            assert not seen.done()
        assert seen.result() == ["one", "two"]


def test_renewals_go_on_when_the_collector_releases_leases_in_their_midst(postgres, schema):
    def release_one(frame, event, argument):
        """As a finalizer may, on the renewing thread and between any two of its lines."""
        if dropped and frame.f_code.co_filename == leases.__file__:
            dropped.pop().release()
        return release_one

    def renewals():
        return postgres.sql(f"select renewed from {schema}.leases where token = {kept.token}")

    dropped = []
    with perdure.open(postgres.new_store(schema=schema, lease_seconds=1)) as store:
        stream = store.log.stream(NOTES, "a")
        threading.settrace(release_one)
        try:
            kept = stream.lease("kept")
        finally:
            threading.settrace(None)
        dropped += [stream.lease(f"dropped-{n}") for n in range(20)]
        until(lambda: not dropped)
        before = renewals()
        until(lambda: renewals() > before)


def test_a_server_that_allows_one_connection_serves_many_threads(postgres, schema, pool):
    def keep_writing(id):
        return [len(write(store.log, id, {"text": n}) and texts(store.log, id)) for n in range(10)]

    postgres.sql(f"create role {schema} login password 'secret' connection limit 1")
    postgres.sql(f"create schema {schema} authorization {schema}")
    url = postgres.new_store(schema=schema, retry_seconds=0)
    with perdure.open(url.replace("postgres@", f"{schema}:secret@")) as store:
        write(store.log, "first", {})
        assert list(pool.map(keep_writing, IDS)) == [list(range(1, 11))] * 4
