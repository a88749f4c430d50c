"""Something that needs a person, with the commands that would settle it."""

from functools import partial

import msgspec

from perdure.cli.modules import suggested
from perdure.cli.output import units
from perdure.cli.output.tables import cut, with_facts, wrapped
from perdure.cli.output.terminal import json_text, paint, say
from perdure.cli.place import Place
from perdure.store.attention import Item

_TITLES = {
    "damaged": ("Damaged", "bold red"),
    "unknown_outcome": ("Unknown outcome", "bold red"),
    "approval": ("Needs approval", "bold yellow"),
    "blocked": ("Blocked", "bold red"),
    "interrupted": ("Interrupted", "bold yellow"),
    "signal": ("Needs a signal", "bold cyan"),
    "failed": ("Failed", "bold red"),
}


class Suggestion(msgspec.Struct, frozen=True):
    action: str
    when: str  # to choose it
    command: str


def show(place: Place, item: Item) -> None:
    lane = "" if item.lane == "main" else f"lane {item.lane}"
    title, style = _TITLES[item.reason]
    facts = lane, units.ago(item.updated), units.spent(item.tokens, item.cost)
    say(with_facts(f"{paint(title, style)}  {item.kind} {paint(item.id, 'bold')}", facts))
    say(*(f"  {line}" for line in wrapped(cut(item.what, 1000), 2)))
    if item.arguments:  # whole, since this is what a person approves
        say(*(f"  {paint(line, 'magenta')}" for line in wrapped(json_text(item.arguments), 2)))
    if item.key:
        say(f"  {paint(f'Its idempotency key is {item.key}.', 'dim')}")
    show_commands(place, item)


def show_commands(place: Place, item: Item) -> None:
    for each in commands(place, item):
        if each.when:
            say(f"    {paint(f'# {each.when}', 'dim')}")
        say(f"    {paint(each.command, 'cyan')}")
    say("")


def commands(place: Place, item: Item) -> list[Suggestion]:
    return [
        Suggestion(action, when, command)
        for action in item.actions
        for when, command in _commands(place, item, action)
    ]


def _commands(place: Place, item: Item, action: str) -> list[tuple[str, str]]:
    lane = None if item.lane == "main" else item.lane
    command = partial(place.command, f"{item.kind} {action.replace('_', '-')}", item.id, lane=lane)
    call, is_unknown = item.call_id or "", item.reason == "unknown_outcome"
    happened, did_not = "if it happened, give its result", "if it did not, run it again"
    match action:
        case "repair":
            return [("", place.command("repair", item.id, kind=item.kind))]
        case "approve":
            return [(did_not if is_unknown else "", command(call))]
        case "deny":
            return [("or refuse it" if is_unknown else "", command(call))]
        case "resolve" if item.kind == "session":
            return [("find out, and tell the model what came of it", command(call, "Done."))]
        case "resolve":
            return [
                (happened, command(step=item.step, result="null")),
                (did_not, command(step=item.step, retry=True)),
            ]
        case "signal":
            return [("", command(item.name or ""))]
        case "resume" if item.kind == "session" and item.reason == "failed":
            # Its script would only be given the recorded failure.
            return [("try again, with your agent's file as MODULE", command(module="MODULE"))]
        case "resume":
            module = suggested(item.module)
            when = "run your script again, or name its file as MODULE" if module == "MODULE" else ""
            return [(when, command(module=module))]
        case "retry":
            return [("or leave it to a worker", command())]
        case "cancel" | "abort":
            return [("or give it up", command())]
    return [("", command())]
