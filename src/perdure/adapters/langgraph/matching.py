"""Which of a thread's recorded calls a guarded call is."""

from collections.abc import Iterable, Iterator

from perdure.adapters.langgraph.thread import Thread
from perdure.errors import ConflictError
from perdure.plain import JsonObject


def closest(name: str, record: JsonObject, candidates: Iterable[JsonObject]) -> JsonObject | None:
    """An object that differs may be another, or the same after a restart, so it is refused."""
    differing = None
    for each in sorted(candidates, key=lambda each: each["call"] != record["call"]):
        labels = each.get("labels", {})
        differing = [key for key, now in record["labels"].items() if labels.get(key, now) != now]
        if not differing:
            return each
    if differing:
        raise ConflictError(
            f"{name} did not run: the same call was made on an object with another {differing[0]}. "
            "Make that call first or, if it is this one, begin the attribute's name with `_`."
        )
    return None


def undelivered(thread: Thread, record: JsonObject) -> Iterator[JsonObject]:
    """Earlier tasks' records of this call: when it was last made, or before an edit."""
    found, last = [], None
    for earlier in reversed(thread.calls.get(record["call"], ())):
        if earlier["root"] != record["root"]:
            if earlier["root"] != (last := last or earlier["root"]):
                break
            found.append(earlier)
    found += [each for each in thread.calls.get(record["step"], ()) if _was_edited(each, record)]
    return (each for each in found if thread.claims[each["run"]] is each)


def _was_edited(earlier: JsonObject, record: JsonObject) -> bool:
    return any(
        earlier.get("path", {}).get(origin, id) != id for origin, id in record["path"].items()
    )
