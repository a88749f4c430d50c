"""The commands for the runs of workflows."""

from typing import Annotated, Any, Literal

import typer
from msgspec.structs import asdict

from perdure.cli import modules
from perdure.cli.options import (
    AsJson,
    Limit,
    Module,
    Prefix,
    RunId,
    Since,
    json_value,
    rows_wanted,
    status_option,
)
from perdure.cli.output import advice, tables, units
from perdure.cli.output.tables import COST, ID, STATUS, TOKENS, UPDATED, Column, number
from perdure.cli.output.terminal import done, hint, json_text, paint, print_json, say
from perdure.cli.place import at
from perdure.errors import ConflictError, PerdureError
from perdure.store.attention import of_run
from perdure.workflows.control.run import Run
from perdure.workflows.control.trace import RunEvent, StepInfo, need_text

Status = Literal[
    "queued", "running", "interrupted", "waiting", "blocked",
    "completed", "failed", "aborted", "damaged",
]  # fmt: skip


def list_runs(
    ctx: typer.Context,
    status: Annotated[Status | None, status_option(Status)] = None,
    workflow: Annotated[str | None, typer.Option(metavar="NAME", help="Only its runs.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only its runs.")] = None,
    prefix: Prefix = "",
    since: Since = None,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """List runs, the last changed first.

    $ perdure run list --status failed --since 12h
    $ perdure run list --workflow digest --json
    """
    limit = rows_wanted(limit, as_json)
    found = at(ctx).store.runs(
        status=status, workflow=workflow, session=session, prefix=prefix, limit=limit
    )
    found = [run for run in found if run.updated >= (since or 0)]
    if as_json:
        print_json(found)
    elif not found:
        at(ctx).found_none("No runs were found.")
    else:
        tables.table(
            (ID, Column("WORKFLOW", least=10), STATUS, UPDATED, number("STEPS"), TOKENS, COST),
            (
                (r.id, r.workflow or "", r.status, r.updated, r.steps, r.tokens, r.cost)
                for r in found
            ),
        )
        tables.mention_more(found, limit)


def show(
    ctx: typer.Context,
    id: RunId,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="All that happened: retries, logs and crashes too.")
    ] = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's input, its last steps, and its result or what it needs.

    $ perdure run show monday
    $ perdure run show monday --timeline
    """
    place = at(ctx)
    run, last = place.run(id), slice(-(rows_wanted(limit, as_json) or 0), None)
    info = run.info()
    if as_json:
        print_json(asdict(info) | {"steps": run.steps()[last], "timeline": run.timeline()[last]})
        return
    facts = info.workflow, units.ago(info.updated), units.spent(info.tokens, info.cost)
    say(tables.heading(run.id, info.status, *facts))
    for name, text in {
        "input": info.input and json_text(info.input),
        "result": info.status == "completed" and json_text(info.result),
        "error": info.error and f"{info.error.get('type')}: {info.error.get('message')}",
        "waits": ", ".join(map(need_text, info.needs)),
        "session": info.session_id,
        "parent": info.parent_id,
    }.items():
        if text:
            say(f"  {paint(f'{name:<8}', 'dim')}{tables.cut(str(text), 3 * tables.width() - 10)}")
    rows: list[Any] = run.timeline() if timeline else run.steps()
    say(*[""] * bool(rows))
    if len(shown := rows[last]) < len(rows):
        say(paint(f"… {len(rows) - len(shown):,} earlier with --limit 0", "dim"))
    _show_events(shown) if timeline else _show_steps(shown)
    if trace := (info.error or {}).get("traceback"):
        say("", *(f"  {paint(line, 'dim')}" for line in str(trace).rstrip().split("\n")))
    view = run.journal.view
    for index, item in enumerate(of_run(place.store, view.fold.summary(view.header))):
        say(*[""] * (index == 0))
        (advice.show_commands if item.reason == "failed" else advice.show)(place, item)


def _show_steps(steps: list[StepInfo]) -> None:
    def row(step: StepInfo) -> tuple[Any, ...]:
        took = units.span(step.ended - step.began) if step.ended and step.began else ""
        result = "" if step.result is None else json_text(step.result)
        outcome = step.run_id or step.session_id or result
        if step.error:
            outcome = f"{step.error.get('type')}: {step.error.get('message')}"
        name = step.name if step.kind in ("step", step.name) else f"{step.kind} {step.name}"
        return step.place, name, step.state, step.attempts, took, outcome[:500]

    names = Column("PLACE", "dim", least=8), Column("STEP", "bold", least=16)
    rest = number("TRIES"), Column("TOOK", is_number=True), Column("OUTCOME", least=10)
    tables.table((*names, STATUS, *rest), map(row, steps))


def _show_events(events: list[RunEvent]) -> None:
    for event in events:
        is_bad = event.type in ("crash", "torn", "lost") or "error" in event.record
        style = "red" if is_bad else "bold" if event.type == "status" else ""
        say(f"{paint(units.clock(event.at), 'dim')}  {paint(event.text, style)}")


def resume(ctx: typer.Context, id: RunId, module: Module, as_json: AsJson = False) -> None:
    """Go on with a run in this process. A failed one is retried from there.

    $ perdure run resume monday --module jobs.py
    """
    run = at(ctx).run(id)
    modules.load(module)
    try:
        at(ctx).store.resume(run.id)
    except PerdureError:
        raise
    except Exception as error:
        raise PerdureError(f"Run {run.id!r} failed: {modules.described(error)}") from error
    info = run.info()
    if as_json:
        print_json(info)
    else:
        say(tables.heading(run.id, info.status, units.spent(info.tokens, info.cost)))
        say(*[json_text(info.result)] * (info.result is not None))


def retry(ctx: typer.Context, id: RunId, as_json: AsJson = False) -> None:
    """Queue a run that failed or kept crashing, for a worker to go on with.

    $ perdure run retry monday
    """
    run = at(ctx).run(id)
    if not run.retry():
        raise ConflictError(f"Run {run.id!r} is {run.status}, so there is nothing to retry.")
    _changed(ctx, run, f"Queued {run.id}.", as_json)


def cancel(ctx: typer.Context, id: RunId, as_json: AsJson = False) -> None:
    """End a run and its children. Their records stay.

    $ perdure run cancel monday
    """
    run = at(ctx).run(id)
    note = f"Cancelled {run.id}." if run.cancel() else f"{run.id} had ended already."
    _changed(ctx, run, note, as_json)


def signal(
    ctx: typer.Context,
    id: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What the run waits for.")],
    value: Annotated[str, typer.Argument(metavar="VALUE", help="JSON, or text.")] = "null",
    signal_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="With this, a repeat does nothing.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send a signal to a run.

    $ perdure run signal monday approved
    $ perdure run signal monday review '{"score": 4}'
    """
    run = at(ctx).run(id)
    run.signal(name, json_value(value), id=signal_id)
    _changed(ctx, run, f"Sent {name} to {run.id}.", as_json)


def resolve(
    ctx: typer.Context,
    id: RunId,
    step: Annotated[
        str | None, typer.Option(metavar="PLACE", help="Its place or name, if there are several.")
    ] = None,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="It happened, with this result.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="It did not: run it again.")] = False,
    error: Annotated[
        str | None, typer.Option(metavar="TEXT", help="It did not: fail it with this message.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Settle a step whose outcome is unknown.

    $ perdure run resolve monday --result '"receipt-118"'
    $ perdure run resolve monday --step send --retry
    """
    if retry + (result is not None) + (error is not None) != 1:
        raise typer.BadParameter("give exactly one of --result, --retry and --error.", ctx)
    run = at(ctx).run(id)
    if result is None:
        run.resolve(step, retry=retry, error=error)
    else:
        run.resolve(step, result=json_value(result))
    _changed(ctx, run, f"Resolved the step of {run.id}.", as_json)


def _changed(ctx: typer.Context, run: Run[Any], note: str, as_json: bool) -> None:
    done(note, as_json, id=run.id, status=(status := run.status))
    if status in ("queued", "interrupted") and not as_json:
        module = modules.suggested(run.journal.view.header.get("module"))
        hint(f"With no worker, go on with: {at(ctx).command('run resume', run.id, module=module)}")


COMMANDS: dict[str, Any] = {"list": list_runs} | {
    each.__name__: each for each in (show, resume, retry, cancel, signal, resolve)
}
