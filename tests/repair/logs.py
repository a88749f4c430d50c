"""Changes a stored log behind the store's back, on either back end."""

from pathlib import Path

import psycopg

SAMPLES = Path(__file__).parents[1] / "samples" / "sessions"
PUBLIC = Path(__file__).parents[3] / "shared" / "samples" / "public"
GARBAGE = b"\xff\xfe#### destroyed ####\n"


def change_line(location, kind, id, number, change):
    """`change` gets line `number`, counted from 1, and returns what replaces it."""
    if "://" not in location:
        path = Path(location, kind, f"{id}.jsonl")
        lines = path.read_bytes().splitlines(keepends=True)
        lines[number - 1] = change(lines[number - 1])
        path.write_bytes(b"".join(lines))
        return
    url, _, schema = location.partition("?perdure_schema=")
    row = f"seq = %s and number = (select number from {schema}.streams where id = %s)"
    place = (number - 1, id.encode())
    with psycopg.connect(url, autocommit=True) as database:
        [(line,)] = database.execute(f"select line from {schema}.lines where {row}", place)
        if changed := change(line):
            database.execute(f"update {schema}.lines set line = %s where {row}", (changed, *place))
        else:
            database.execute(f"delete from {schema}.lines where {row}", place)


def destroy(location, id, number, kind="sessions"):
    change_line(location, kind, id, number, lambda line: GARBAGE)


def damage_in(report):
    problems = [p for stream in getattr(report, "findings", [report]) for p in stream.problems]
    return [(problem.line, problem.code) for problem in problems if problem.is_damage]


def texts(session):
    """None stands for a placeholder."""
    return [None if each.get("lost") else each.text for each in session.messages()]


def chat(store, id="s", count=6):
    session = store.session(id)
    for number in range(count):
        session.append(f"m{number}")
    return session
