"""Every row of the table. A *must* is required, and an *aim* is where we are going."""

from functools import partial

from benchmarks.inputs import PAYLOAD
from benchmarks.rows import Group, Row, case
from benchmarks.workloads import agents, commands, frameworks, sessions, state, upkeep, workflows

Limit = partial(Row, at_most=True)
Flat = partial(Limit, must=1.3, aim=1.1)
on_postgres = partial(case, postgres=True)
slowly = partial(case, sync_ms=2)

IMPORT_DBOS = "from dbos import DBOS"
MANY_SESSIONS = case(sessions.seed_many, n=10_000)


def session_of(n):
    return case(sessions.seed, n=n)


def on_fixture(workload, seed, n, **options):
    return case(workload, given=case(seed, n=n), n=n, **options)


def append_rows():
    ours, bare = case(sessions.append, n=2000), case(sessions.append_bare, n=2000)
    yield Limit("append a message", ours, {"write + fdatasync": bare}, 1.4, 1.15)
    yield Row("append a message", ours, {"LangGraph": case(sessions.append_langgraph, n=2000)})
    yield Limit("syncs for an append", ours, must=1, figure="syncs")


def delta_channel(make=case, n=200):
    loop = partial(make, frameworks.langgraph, n=n, kept="own")
    return {f"LangGraph {kind}": loop(channel=kind) for kind in ("delta", "delta, no snapshots")}


def turn_rows():
    for name, is_async, must, aim in (("run", False, 4, 8), ("arun", True, 2, 4)):
        short, long = (case(agents.turns, n=n, is_async=is_async) for n in (200, 10_000))
        yield Row(f"agent turn, {name}", short, delta_channel(), must, aim)
        yield Flat(f"turn of 10,000, {name}", long, {"ours of 200": short})
        yield Limit(f"syncs for a turn, {name}", long, must=2, figure="syncs")
    ours = case(agents.turns, n=200, is_async=False)
    yield Limit("bytes for a turn", ours, {"its payload": PAYLOAD}, 2.6, 2.35, figure="bytes")


def open_rows():
    def readers(n, last=None):
        read = partial(on_fixture, n=n, last=last)
        return read(sessions.read, sessions.seed), {
            "OpenAI Agents": read(sessions.read_openai, sessions.seed_openai),
            "eventsourcing": read(sessions.read_eventsourcing, sessions.seed_eventsourcing),
        }

    ours, rivals = readers(10_000)
    # Not among the rivals for the last 200, since it can only read everything.
    rivals["LangGraph"] = on_fixture(sessions.read_langgraph, sessions.seed_langgraph, 10_000)
    yield Row("open, read 10,000 messages", ours, rivals, 1.5, 2)
    yield Row("open, read last 200 of 100,000", *readers(100_000, last=200), 1, 2)


def context_rows():
    for name, figure in (("time", "time"), ("memory", "allocated")):
        build = partial(case, sessions.context, traced=figure == "allocated")
        small, large = (
            build(n=n, given=case(sessions.seed, n=n, compacted=True)) for n in (1000, 100_000)
        )
        job = f"compacted context of 100,000, {name}"
        yield Flat(job, large, {"ours of 1,000": small}, must=2, figure=figure)


def steps(make=case, n=2000):
    """A safe step, a default one, and the peer's."""
    engines = workflows.on_perdure_safe, workflows.on_perdure, workflows.on_dbos
    return [make(workflows.steps, n=n, engine=engine) for engine in engines]


def step_rows():
    safe, default, dbos = steps()
    yield Row("workflow step, safe", safe, {"DBOS, SQLite WAL": dbos}, 6, 10)
    yield Row("workflow step, default", default, {"DBOS, SQLite WAL": dbos}, 4, 6)
    yield Limit("syncs for a safe step", safe, must=1, figure="syncs")
    yield Limit("syncs for a default step", default, must=2, figure="syncs")


def replay_rows():
    def replay(engine):
        killed = case(workflows.seed_killed, n=2000, engine=engine)
        return case(workflows.replay, given=killed, n=2000, engine=engine)

    rivals = {"DBOS": replay(workflows.on_dbos), "LangGraph": replay(workflows.on_langgraph)}
    yield Row("replay 2,000 steps after a kill", replay(workflows.on_perdure), rivals, 10, 30)


def contest(kb, make=case, n=250):
    contend = partial(make, state.contend, n=n, kb=kb)
    return contend(engine=state.on_perdure), {"SQLite + msgspec": contend(engine=state.on_sqlite)}


def small_state_rows():
    ours, rivals = contest(10)
    yield Row("state commit, 4 processes, 10 KB", ours, rivals, 1.3, 2)
    yield Limit("syncs for a state commit", ours, must=1, figure="syncs")


def large_state_rows():
    yield Row("state commit, 4 processes, 1 MB", *contest(1000), 15, 40)


def postgres_rows():
    safe, default, dbos = steps(on_postgres)
    turns = (on_postgres(each, n=200) for each in (agents.turns, agents.turns_dbos))
    queues = (on_postgres(each, n=500) for each in (workflows.queue, workflows.queue_dbos))
    races = {"agent turn": turns, "safe step": (safe, dbos), "queued run": queues}
    for job, (ours, theirs) in races.items():
        yield Row(f"PostgreSQL: {job}", ours, {"DBOS": theirs}, 2, 3)
    yield Row("PostgreSQL: default step", default, {"DBOS": dbos}, 2, 3)


def import_rows():
    ours, dbos = (case(commands.importing, statement=s) for s in ("import perdure", IMPORT_DBOS))
    yield Row("import perdure", ours, {"DBOS": dbos}, 4, 8)


def listing_rows():
    ours, bare = (
        case(each, given=MANY_SESSIONS, n=10_000)
        for each in (sessions.listing, sessions.listing_bare)
    )
    yield Limit("list 10,000 sessions", ours, {"stat of each file": bare}, 5)


def upkeep_rows():
    def job(name, n):
        if name == "import":
            return case(upkeep.import_, given=job("export", n))
        return case(getattr(upkeep, name), given=session_of(n), n=n)

    for name in ("fork", "export", "import", "check", "repair"):
        yield Limit(
            f"{name} 100,000", job(name, 100_000), {"ours of 10,000": job(name, 10_000)}, 12
        )
    parse = case(upkeep.parse, given=job("export", 100_000))
    yield Limit("import 100,000", job("import", 100_000), {"json.loads": parse}, 5)


def agent_rows():
    crowd = case(agents.crowd, n=1000)
    yield Row("1,000 agents, 50 ms model: turns", crowd, figure="rate")
    yield Row("1,000 agents: longest stall", crowd, figure="stall")
    short, long = (case(agents.provider_share, n=n) for n in (10, 1000))
    yield Flat("our share of a provider turn at 1,000", long, {"ours at 10 messages": short})


def long_run_rows():
    short, long = (steps(n=n)[0] for n in (2000, 100_000))
    for figure in ("time", "bytes"):
        yield Flat(f"step of 100,000, {figure}", long, {"ours of 2,000": short}, figure=figure)
    few, many = (
        case(workflows.drain, given=case(workflows.seed_finished, n=n), n=300)
        for n in (100, 100_000)
    )
    yield Flat("worker beside 100,000 finished runs", many, {"ours beside 100": few})


def long_state_rows():
    late = case(state.commands, given=case(state.commands, n=100_000), n=100)
    yield Flat("command after 100,000", late, {"ours after 100": case(state.commands, n=100)})
    few, many = (case(state.one_key, n=n) for n in (100, 100_000))
    yield Flat("change one key of 100,000", many, {"ours of 100": few}, must=2)
    first = case(state.first_commit, given=case(state.seed_histories, n=30_000))
    yield Limit("I/O to open 30 MB and commit", first, {"the limit": 30_000}, 1, figure="traffic")


def adapter_rows():
    graph = partial(case, frameworks.langgraph, n=200, channel="list")
    openai = partial(case, frameworks.openai_agents, n=200)
    loops = {"LangGraph": graph, "LangGraph delta": partial(graph, channel="delta")}
    for name, loop in (loops | {"OpenAI Agents": openai}).items():
        ours, own = loop(kept="perdure"), {"its SQLite store": loop(kept="own")}
        yield Row(f"{name} turn", ours, own, 1)
        yield Row(f"{name} turn, over memory", ours, own, aim=2, floor=loop(kept="memory"))
    durable = openai(kept="perdure", in_workflow=True)
    yield Row("OpenAI Agents turn, as steps", durable, {"its SQLite store": openai(kept="own")}, 1)

    short, long = graph(kept="perdure"), graph(kept="perdure", n=1000)
    yield Row("LangGraph turn of 1,000", long, {"its SQLite store": graph(kept="own", n=1000)}, 1)
    stored = partial(Row, "LangGraph bytes for a turn", short, figure="bytes")
    yield stored({"its SQLite store": graph(kept="own")})
    yield stored({"4 MB in 200 turns": 20_000}, 1, at_most=True)
    yield Flat("LangGraph bytes, turn of 1,000", long, {"ours of 200": short}, figure="bytes")

    # These two frameworks have no store on disk.
    pydantic = partial(case, frameworks.pydantic_ai, n=50)
    claude = partial(case, frameworks.claude, n=500)
    for job, loop, options in (
        ("Pydantic AI turn", pydantic, {}),
        ("Pydantic AI turn, as steps", pydantic, {"in_workflow": True}),
        ("Claude Agent SDK entry", claude, {}),
    ):
        yield Row(job, loop(kept="perdure", **options), {"its memory store": loop(kept="memory")})


def command_rows():
    usage, dbos = case(commands.usage), case(commands.python, statement=IMPORT_DBOS)
    listing = partial(case, commands.list_sessions, given=MANY_SESSIONS, n=10_000)
    yield Row("perdure --help", usage, {"importing DBOS": dbos}, 1)
    for job, ours in {
        "session list, a screen of 10,000": listing(limit=30),
        "session list, all 10,000": listing(limit=0),
        "session show, end of 100,000": on_fixture(commands.show_end, sessions.seed, 100_000),
        "search again, in 10,000 sessions": case(commands.search, given=MANY_SESSIONS, n=10_000),
    }.items():
        yield Limit(job, ours, {"perdure --help": usage}, 2)


def viewer_rows():
    short, long = (on_fixture(commands.first_page, sessions.seed, n) for n in (1000, 100_000))
    yield Limit("viewer's first page of 100,000", long, {"ours of 1,000": short}, 2)


def slow_disk_rows():
    safe, default, dbos = steps(slowly, 200)
    put = {"LangGraph": slowly(sessions.append_langgraph, n=200)}
    on_server = partial(slowly, postgres=True, n=100)
    for job, ours, rivals in (
        ("append", slowly(sessions.append, n=200), put),
        ("agent turn", slowly(agents.turns, n=100), delta_channel(slowly, 100)),
        ("safe step", safe, {"DBOS, SQLite WAL": dbos}),
        ("default step", default, {"DBOS, SQLite WAL": dbos}),
        ("state commit, 10 KB", *contest(10, slowly, 50)),
        ("PostgreSQL turn", on_server(agents.turns), {"DBOS": on_server(agents.turns_dbos)}),
    ):
        yield Row(f"2 ms syncs: {job}", ours, rivals)


def untuned_rows(postgres):
    make, where = partial(case, postgres=postgres), "PostgreSQL: " * postgres

    def both_ways(job, ours, rival, theirs):
        for suffix, is_async in (("", False), (", async", True)):
            yield Row(where + job + suffix, ours(is_async=is_async), {rival: theirs})

    for shape, n in {"real": 1000, "tiny": 1000, "huge": 20, "images": 50}.items():
        data = {"n": n, "shape": shape}
        ours, theirs = partial(make, sessions.append, **data), sessions.append_langgraph
        yield from both_ways(f"append, {shape}", ours, "LangGraph", make(theirs, **data))
        ours = partial(case, sessions.read, given=make(sessions.seed, **data), n=n)
        theirs = case(sessions.read_langgraph, given=make(sessions.seed_langgraph, **data), n=n)
        yield from both_ways(f"read {n:,}, {shape}", ours, "LangGraph", theirs)
    ours = partial(make, sessions.append, n=500, apart=True)
    theirs = make(sessions.append_langgraph, n=500, apart=True)
    yield from both_ways("start a session", ours, "LangGraph", theirs)
    ours, theirs = partial(make, workflows.short_runs, n=100), workflows.short_runs_dbos
    yield from both_ways("three-step run", ours, "DBOS", make(theirs, n=100))
    wide = make(sessions.branch_out, n=1000)
    yield Row(f"{where}add one of 1,000 branches", wide)
    yield Row(f"{where}read 1,000 branches", case(sessions.tree, given=wide, n=1000))
    parse = {"json.loads": case(upkeep.parse)}
    yield Limit(f"{where}import the real sessions", make(upkeep.import_), parse)


# Short measurements are noisier, and get more runs.
HEADLINE = {
    "append": Group([*append_rows()], runs=7),
    "turn": Group([*turn_rows()]),
    "open": Group([*open_rows()], runs=5),
    "context": Group([*context_rows()], runs=5),
    "steps": Group([*step_rows()]),
    "replay": Group([*replay_rows()]),
    "state": Group([*small_state_rows()], runs=7),
    "large-state": Group([*large_state_rows()]),
    "postgres": Group([*postgres_rows()], runs=7),
    "import": Group([*import_rows()], runs=5),
}
GROUPS = HEADLINE | {
    "listing": Group([*listing_rows()], runs=5),
    "upkeep": Group([*upkeep_rows()]),
    "agents": Group([*agent_rows()]),
    "long-runs": Group([*long_run_rows()]),
    "long-state": Group([*long_state_rows()], runs=5),
    "adapters": Group([*adapter_rows()]),
    "commands": Group([*command_rows()], runs=5),
    "viewer": Group([*viewer_rows()]),
    "slow-disk": Group([*slow_disk_rows()]),
    "untuned": Group([*untuned_rows(postgres=False)]),
    "untuned-postgres": Group([*untuned_rows(postgres=True)]),
}
