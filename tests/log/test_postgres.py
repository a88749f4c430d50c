"""What only PostgreSQL has: URLs, privileges, a schema, and rows that someone may edit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import perdure
from perdure.errors import DamagedError, InvalidValueError, StorageError, VersionError
from perdure.log import Query
from tests.support.notes import NOTES, stored, texts, write
from tests.support.postgres import HOST, binary, free_port

SECRET = "hunter2"


def all_that_shows(error):
    chain = []
    while error:
        chain.append(f"{error} {error!r} {vars(error)}")
        error = error.__cause__ or error.__context__
    return " ".join(chain)


@pytest.fixture
def schema(request):
    return f"s{abs(hash(request.node.nodeid))}"


@pytest.fixture
def url(postgres, schema):
    return postgres.new_store(schema=schema)


@pytest.fixture
def log(url):
    with perdure.open(url) as store:
        yield store.log


@pytest.fixture
def user_url(postgres, schema, url):
    """For a role that has the schema's name and no privileges."""
    postgres.sql(f"create role {schema} login password '{SECRET}'")
    return url.replace("postgres@", f"{schema}:{SECRET}@")


@pytest.mark.parametrize(
    "rest",
    [
        "me:hunter2%zz@{host}/db",
        "me:x@hunter2@{host}/db",
        "me:x/hunter2@{host}/db",
        "me:hunter2",
        "me:hunter2 x@{host}/db",
        "me:hunter2\ud800@{host}/db",
        "me:hunter2@[::1/db",
        "{host}?password=x@hunter2",
        "{host}/db?password=x&hunter2",
        "me:hunter2@{host}/db?colour=red",
        "me:hunter2@{host}/db?perdure_colour=red",
        "me:hunter2@{host}/db?perdure_schema=a;b",
        "me:hunter2@{host}/db?perdure_lease_seconds=nan",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(rest):
    with pytest.raises(InvalidValueError, match=r"URL|perdure_") as caught:
        perdure.open("postgresql://" + rest.format(host=HOST))
    assert SECRET not in all_that_shows(caught.value)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("me:hunter2@{host}:{unused}/postgres", "refused"),
        ("me:hunter2@{host}:{port}/postgres", "password authentication failed"),
        ("me@{host}:{port}/postgres?password=hunter2", "password authentication failed"),
        ("postgres:hunter2@{host}:{port}/absent", '"absent" does not exist'),
        ("me:hunter2@{host}:{port}/postgres?sslmode=maybe", "sslmode"),
    ],
)
def test_a_failed_connection_names_its_cause_and_no_password(postgres, rest, cause, caplog):
    rest = rest.format(host=HOST, port=postgres.port, unused=free_port())
    with perdure.open(f"postgresql://{rest}") as store, pytest.raises(StorageError) as caught:
        write(store.log, "a", {})
    assert cause in str(caught.value)
    assert SECRET not in all_that_shows(caught.value) + repr(store) + caplog.text


def test_a_missing_extra_is_named():
    script = "import sys, perdure; sys.modules['psycopg'] = None; perdure.open('postgresql:///db')"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "MissingExtraError" in error
    assert "perdure[postgres]" in error


def test_a_schema_of_its_own_is_all_that_a_role_needs(postgres, schema, user_url):
    with perdure.open(user_url) as store:
        with pytest.raises(StorageError, match="needs CREATE on the database") as caught:
            write(store.log, "a", {})
        assert SECRET not in all_that_shows(caught.value)
        postgres.sql(f"create schema {schema} authorization {schema}")
        assert write(store.log, "a", {}).seq == 1


def test_the_documented_grants_let_a_role_read_and_then_write(postgres, schema, log, user_url):
    write(log, "a", *[{"text": "one"}] * 200)
    postgres.sql(f"delete from {schema}.checkpoints")  # so that the reader tries to save one
    with perdure.open(user_url) as store:
        with pytest.raises(StorageError, match="permission denied for schema"):
            texts(store.log, "a")
        postgres.sql(f"grant usage on schema {schema} to {schema}")
        postgres.sql(f"grant select on all tables in schema {schema} to {schema}")
        assert len(texts(store.log, "a")) == 200
        with pytest.raises(StorageError, match="A privilege is missing"):
            write(store.log, "a", {})
        postgres.sql(f"grant insert, update, delete on all tables in schema {schema} to {schema}")
        postgres.sql(f"grant usage on all sequences in schema {schema} to {schema}")
        with store.log.stream(NOTES, "b").lease("drive") as lease:
            assert write(store.log, "b", {}, lease=lease).seq == 1


def test_a_newer_schema_is_left_alone(postgres, schema, log):
    write(log, "a", {})
    log.close()
    postgres.sql(f"update {schema}.version set perdure = 2")
    for use in (texts, lambda *place: write(*place, {})):
        with pytest.raises(VersionError, match="Upgrade perdure"):
            use(log, "a")
    assert postgres.sql(f"select count(*) from {schema}.lines") == [(2,)]


@pytest.mark.parametrize("table", ["streams", "version"])
def test_another_programs_tables_are_left_alone(postgres, schema, log, table):
    postgres.sql(f"create schema {schema}; create table {schema}.{table} (theirs int)")
    with pytest.raises(VersionError, match="another program"):
        write(log, "a", {})
    assert postgres.sql("select tablename from pg_tables where schemaname = %s", schema) == [
        (table,)
    ]


def test_a_dropped_schema_is_an_empty_store(postgres, schema, log):
    write(log, "a", {"text": "old"})
    postgres.sql(f"drop schema {schema} cascade")
    assert (texts(log, "a"), log.exists()) == ([], False)
    assert write(log, "a", {"text": "new"}).seq == 1


@pytest.mark.parametrize(
    ("edit", "line", "code"),
    [
        ("update {}.lines set line = set_byte(line, 10, 88) where seq = 2", 3, "checksum_mismatch"),
        ("update {}.lines set line = '' where seq = 3", 4, "checksum_mismatch"),
        ("delete from {}.lines where seq = 2", 3, "non_consecutive_seq"),
        ("delete from {}.lines where seq = 3", 4, "non_consecutive_seq"),
        ("delete from {}.lines", 1, "non_consecutive_seq"),
    ],
)
def test_an_edited_row_is_damage(postgres, schema, url, log, edit, line, code):
    view = write(log, "a", {"text": "one"}, {"text": "two"}, {"text": "three"})
    postgres.sql(edit.format(schema))
    with perdure.open(url) as store, pytest.raises(DamagedError) as caught:
        texts(store.log, "a")
    assert (caught.value.line, caught.value.code) == (line, code)
    with pytest.raises(DamagedError):
        list(view.records())
    raw = postgres.sql(f"select line from {schema}.lines order by seq")
    assert stored(log, "a") == [each for (each,) in raw]


def test_a_damaged_checkpoint_changes_no_answer(postgres, schema, url, log):
    write(log, "a", *[{}] * 200)
    edit = "overlay(checkpoint placing '9' from position('200'::bytea in checkpoint))"
    assert postgres.sql(f"update {schema}.checkpoints set checkpoint = {edit} returning 1")
    with perdure.open(url) as store:
        assert store.log.journal(NOTES, "a").read().fold.count == 200


def test_erasing_leaves_no_row_and_keeping_leaves_the_original(postgres, schema, log):
    def counts():
        tables = ("lines", "keys", "checkpoints", "aside", "streams")
        return [postgres.sql(f"select count(*) from {schema}.{each}")[0][0] for each in tables]

    write(log, "a", *[{"text": "secret", "keys": ["k"]}] * 200)
    journal = log.journal(NOTES, "a")
    journal.replace(journal.stream.stamp(), {}, [{"text": "repaired"}], keep=True)
    assert counts()[0] == 201 + 2
    journal.delete(journal.stream.stamp())
    assert counts() == [0] * 5


def test_more_keys_than_one_call_takes(log):
    records = ({"keys": [f"{n}.{k}" for k in range(60)]} for n in range(1000))
    view = log.journal(NOTES, "a").create({}, records)
    assert [view.find(f"{n}.59")["seq"] for n in (0, 999)] == [1, 1000]


def test_due_reads_only_its_index(postgres, schema, log):
    for id in range(300):
        write(log, str(id), {"due": 5 if id == 7 else None})
    assert len(log.summaries(NOTES, Query())) == 300
    read = f"select pg_stat_get_xact_tuples_returned('{schema}.%s'::regclass)"
    with postgres.connect() as connection, connection.transaction():
        assert len(connection.execute(f"select {schema}.due('notes', 10)").fetchall()) == 1
        for relation, count in [("streams", 0), ("streams_by_id", 0), ("streams_due", 1)]:
            assert connection.execute(read % relation).fetchone() == (count,)


@pytest.mark.parametrize("level", ["repeatable%5C%20read", "serializable"])
def test_a_stricter_default_isolation_level_changes_nothing(url, level):
    def add_many(_):
        with perdure.open(f"{url}&options=-c%20default_transaction_isolation%3D{level}") as store:
            journal = store.log.journal(NOTES, "a")
            for _ in range(20):
                journal.commit(lambda draft: draft.add({"text": draft.fold.count}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_many, range(4)))
    with perdure.open(url) as store:
        assert texts(store.log, "a") == list(range(80))


def test_two_connections_serve_many_creates_that_read_as_they_go(postgres):
    def fork(id):
        return store.log.journal(NOTES, id).create({}, source.records()).seq

    with perdure.open(postgres.new_store(pool_size=2)) as store, ThreadPoolExecutor(4) as pool:
        source = write(store.log, "source", *[{"text": "x" * 1000}] * 3000)
        assert list(pool.map(fork, "abcd")) == [3000] * 4


def test_a_script_that_never_closes_its_store_exits_quietly(url):
    script = "import sys, perdure; log = perdure.open(sys.argv[1]).log; log.exists()"
    done = subprocess.run([sys.executable, "-c", script, url], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_dump_restores_to_a_working_store(postgres, schema, url, log, tmp_path):
    lease = log.stream(NOTES, "a").lease("drive")
    write(log, "a", {"text": "one", "keys": ["k"]}, lease=lease)
    dump, restored = tmp_path / "store.dump", postgres.url.removesuffix("postgres") + schema
    options = [f"--schema={schema}", f"--exclude-table-data={schema}.leases", "--format=custom"]
    subprocess.run([binary("pg_dump"), *options, f"--file={dump}", postgres.url], check=True)
    postgres.sql(f"create database {schema}")
    subprocess.run([binary("pg_restore"), f"--dbname={restored}", "--no-owner", dump], check=True)
    with perdure.open(f"{restored}?perdure_schema={schema}") as store:
        assert stored(store.log, "a") == stored(log, "a")
        with store.log.stream(NOTES, "a").lease("drive") as lease:
            assert write(store.log, "a", {}, lease=lease).find("k")["text"] == "one"
        assert write(store.log, "b", {}).seq == 1
