"""Cut connections, restarts and frozen processes."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import perdure
from perdure.errors import BusyError, StorageError
from perdure.log import Moved
from perdure.waiting import block
from tests.support.notes import NOTES, stored, texts, write
from tests.support.postgres import Postgres, Proxy

MOMENTS = ["before", "midway", "during", "after"]


@pytest.fixture(params=["postgres", "pgbouncer"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(server):
    with Proxy(server) as running:
        yield running


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(perdure.open(url)).log


@pytest.fixture(scope="module")
def own_server(postgres):
    """With default durability, and for tests to stop."""
    with Postgres(wal_writer_delay="10s") as running:
        yield running


@contextmanager
def child(script, url):
    prelude = "import sys, perdure; from tests.support.notes import *\n"
    command = [
        sys.executable,
        "-uc",
        f"{prelude}log = perdure.open(sys.argv[1]).log\n{script}",
        url,
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def large():
    return ({"text": "x" * 1000, "keys": [f"k{n}"]} for n in range(3000))


def rows(server, url, table):
    schema = url.partition("perdure_schema=")[2].partition("&")[0]
    return server.sql(f"select count(*) from {schema}.{table}")[0][0]


@pytest.mark.parametrize("when", MOMENTS)
def test_a_cut_call_takes_effect_once(proxy, opened, when):
    log = opened(proxy.new_store())
    journal = log.journal(NOTES, "a")
    proxy.cut("acquire", when)
    lease = journal.stream.lease("drive")
    proxy.cut("publish", when)
    write(log, "a", {"text": "one"}, lease=lease)
    proxy.cut("append", when)
    write(log, "a", {"text": "two"}, {"text": "three"}, lease=lease)
    proxy.cut("read", when)
    assert texts(log, "a") == ["one", "two", "three"]
    proxy.cut("release", when)
    lease.release()
    assert not journal.stream.is_leased("drive")
    proxy.cut("publish", when)
    assert journal.replace(journal.stream.stamp(), {}, [{"text": "new"}]).seq == 1
    proxy.cut("remove", when)
    journal.delete(journal.stream.stamp())
    assert (stored(log, "a"), proxy.cuts) == ([], 7)


@pytest.mark.parametrize("when", MOMENTS)
def test_a_large_create_survives_cuts(proxy, opened, when):
    def cut_twice():
        for number, record in enumerate(large()):
            if number in (0, 1500):
                proxy.cut("stage", when)
            yield record

    url = proxy.new_store()
    opened(url).journal(NOTES, "a").create({}, cut_twice())
    assert (len(texts(opened(url), "a")), proxy.cuts) == (3000, 2)


def test_a_commit_is_known_as_ours_after_another_has_followed_it(proxy, opened):
    url = proxy.new_store()
    log, other = opened(url), opened(url)
    write(log, "a", {"text": "one"})
    proxy.cut("append", "after", then=lambda: write(other, "a", {"text": "theirs"}))
    write(log, "a", {"text": "ours"})
    assert texts(log, "a") == ["one", "ours", "theirs"]


def test_a_commit_that_arrives_after_its_repeat_does_nothing(proxy, opened):
    log = opened(proxy.new_store())
    write(log, "a", {"text": "one"})
    proxy.cut("append", "late")
    write(log, "a", {"text": "two"})
    proxy.deliver()
    assert texts(log, "a") == ["one", "two"]


def test_a_commit_in_doubt_is_not_repeated_on_a_rewritten_stream(proxy, opened):
    def rewrite():
        journal = other.journal(NOTES, "a")
        journal.replace(journal.stream.stamp(), {}, list(journal.read().records()))

    url = proxy.new_store()
    log, other = opened(url), opened(url)
    write(log, "a", {"text": "one"})
    proxy.cut("append", "after", then=rewrite)
    with pytest.raises(StorageError, match="may or may not"):
        write(log, "a", {"text": "two"})
    assert texts(log, "a") == ["one", "two"]


def test_each_write_is_one_round_trip(proxy, opened):
    log = opened(proxy.new_store(lease_seconds=1000))
    for id in ("warming up", "measured"):
        proxy.requests.clear()
        journal = log.journal(NOTES, id)
        with journal.stream.lease("drive") as lease:
            journal.create({}, [{"keys": ["a"]}])
            write(log, id, {"keys": ["b"]}, {"keys": ["c"]}, lease=lease)
    assert proxy.requests == ["acquire", "publish", "append", "release"]


def test_opening_a_short_stream_is_one_round_trip(proxy, opened):
    url = proxy.new_store()
    for id in ("warming up", "measured"):
        write(opened(url), id, {"text": "one"})
    log = opened(url)
    log.journal(NOTES, "warming up").read()
    proxy.requests.clear()
    assert (log.journal(NOTES, "measured").read().seq, proxy.requests) == (1, ["read"])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["shutdown", "crash"])
def test_writers_ride_out_a_restart(own_server, opened, how):
    def keep_writing(id):
        with log.stream(NOTES, id).lease("drive") as lease:
            count = 0
            while not restarted.is_set() or count % 20:
                write(log, id, {"text": count}, lease=lease)
                count += 1
                if count == 5:
                    writing.wait(30)
        return count

    url = own_server.new_store()
    log, writing, restarted = opened(url), threading.Barrier(4), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(keep_writing, "abc")
        try:
            writing.wait(30)
            own_server.stop(how)
            own_server.start()
        finally:
            restarted.set()
    for id, count in zip("abc", counts, strict=True):
        assert texts(opened(url), id) == list(range(count))


@pytest.mark.parametrize("last", ["create", "append", "delete"])
def test_asynchronous_commit_is_overridden(own_server, opened, last):
    url = own_server.new_store() + "&options=-c%20synchronous_commit%3Doff"
    log = opened(url)
    with log.stream(NOTES, "a").lease("drive"):
        view = write(log, "a", {"text": "one"})
    if last == "append":
        write(log, "a", {"text": "two"})
    elif last == "delete":
        view.stream.replace(view.stream.stamp(), None)
    own_server.stop(signal.SIGQUIT)
    own_server.start()
    assert texts(log, "a") == {"create": ["one"], "append": ["one", "two"], "delete": []}[last]


def test_a_server_that_stays_away_gives_an_error_and_is_used_again_later(own_server, opened):
    url = own_server.new_store(retry_seconds=0.2, lease_seconds=1)
    log = opened(url)
    lease = log.stream(NOTES, "a").lease("drive")
    write(log, "a", {"text": "one"}, lease=lease)
    own_server.stop()
    try:
        with pytest.raises(StorageError, match="may or may not"):
            write(log, "a", {"text": "lost"}, lease=lease)
        lease.release()
    finally:
        own_server.start()
    with log.stream(NOTES, "a").lease("drive") as lease:
        write(log, "a", {"text": "two"}, lease=lease)
    assert texts(log, "a") == ["one", "two"]


def test_a_lease_is_renewed_until_its_holder_freezes_and_is_then_fenced(server, opened):
    script = """
lease = log.stream(NOTES, "a").lease("drive")
write(log, "a", {"text": "held"}, lease=lease)
print(lease.fence)
input()
try:
    write(log, "a", {"text": "woken"}, lease=lease)
except perdure.PerdureError as error:
    lease.release()
    print(type(error).__name__)
"""
    url = server.new_store(lease_seconds=1)
    journal = opened(url).journal(NOTES, "a")
    with child(script, url) as holder:
        fence = int(holder.stdout.readline())
        assert block(journal.lease("drive", 1.5)) is None
        holder.send_signal(signal.SIGSTOP)
        lease = block(journal.lease("drive", 30))
        assert lease.fence > fence
        holder.send_signal(signal.SIGCONT)
        # The stream is where the holder left it, so only the fence can stop this write.
        assert holder.communicate("\n")[0] == f"{BusyError.__name__}\n"
    assert journal.stream.is_leased("drive")
    assert texts(journal.log, "a") == ["held"]


def test_a_dead_holder_on_another_machine_is_waited_out(postgres, opened):
    url = postgres.new_store(lease_seconds=2)
    journal = opened(url).journal(NOTES, "a")
    script = """
import socket
socket.gethostname = lambda: "elsewhere"
perdure.log.postgres.processes._scope.cache_clear()
print(perdure.open(sys.argv[1]).log.stream(NOTES, "a").lease("drive").fence)
input()
"""
    with child(script, url) as holder:
        fence = int(holder.stdout.readline())
    assert journal.stream.lease("drive") is None
    assert block(journal.lease("drive", 30)).fence > fence


def test_a_process_frozen_in_its_turn_or_in_a_create_holds_nobody_up(postgres, opened):
    script = """
def frozen():
    yield from ({"text": "x" * 1000} for _ in range(3000))
    print("stuck")
    input()
log.stream(NOTES, "a").in_turn(lambda: log.journal(NOTES, "b").create({}, frozen()))
"""
    url = postgres.new_store()
    log = opened(url)
    write(log, "a", {"text": "one"})
    with child(script, url) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        assert rows(postgres, url, "lines") > 1000
        write(log, "a", {"text": "two"})
        write(log, "b", {"text": "mine"})
    assert (texts(log, "a"), texts(log, "b")) == (["one", "two"], ["mine"])
    assert rows(postgres, url, "lines") == 5  # and nothing that the other had staged


def test_a_large_create_that_was_overtaken_leaves_nothing(postgres, opened):
    def overtaken():
        yield from large()
        write(opened(url), "a", {"text": "first"})
        yield from large()

    url = postgres.new_store()
    with pytest.raises(Moved):
        opened(url).journal(NOTES, "a").create({}, overtaken())
    assert [rows(postgres, url, table) for table in ("lines", "aside")] == [2, 0]


def test_ten_processes_create_the_schema_at_once(server, opened):
    url = server.new_store()
    script = 'log.exists(); print("ready"); input(); write(log, "a", {"text": "hello"})'
    with ExitStack() as stack:
        starters = [stack.enter_context(child(script, url)) for _ in range(10)]
        assert [each.stdout.readline() for each in starters] == ["ready\n"] * 10
        for each in starters:
            print(file=each.stdin, flush=True)
        assert [each.wait() for each in starters] == [0] * 10
    assert texts(opened(url), "a") == ["hello"] * 10


def test_ctrl_c_during_a_call_leaves_the_log_usable(postgres, opened):
    def interrupt():
        waiting = "select from pg_stat_activity where wait_event_type = 'Lock'"
        while not postgres.sql(waiting):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    log = opened(postgres.new_store(schema="interrupted"))
    write(log, "a", {"text": "one"})
    with postgres.connect() as blocker, blocker.transaction():
        blocker.execute("select from interrupted.streams for update")
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            write(log, "a", {"text": "interrupted"})
    write(log, "a", {"text": "two"})
    assert texts(log, "a") == ["one", "two"]
