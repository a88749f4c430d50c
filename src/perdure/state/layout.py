"""Which paths of a document hold histories and cold values. The fold has references there."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

from perdure.errors import InvalidValueError
from perdure.plain import MAX_DEPTH, JsonObject
from perdure.state.large import DICTS, LISTS
from perdure.state.patch import Path, Stored

HISTORY, COLD = "history", "cold"

Layout: TypeAlias = dict[str, str]  # from a pattern to its kind
Reference: TypeAlias = JsonObject  # {"ref": id, "length": number of entries}


class Shape:
    """The patterns as they apply at one place. Where none applies, the shape is None."""

    __slots__ = ("kind", "named", "other")

    def __init__(self, rests: list[tuple[list[str], str, str]]) -> None:
        ending = {kind: pattern for steps, kind, pattern in rests if not steps}
        deeper = [rest for rest in rests if rest[0]]
        self.kind = HISTORY if HISTORY in ending else COLD if ending else None
        if self.kind and deeper:
            raise InvalidValueError(
                f"The pattern {deeper[0][2]!r} lies inside {ending[self.kind]!r}. Histories and "
                "cold values cannot hold one another: declare the parts side by side."
            )

        def below(step: str) -> Shape | None:
            found = [(s[1:], kind, text) for s, kind, text in deeper if s[0] in (step, "*")]
            return Shape(found) if found else None

        self.other = below("*")
        steps = {steps[0] for steps, _, _ in deeper} - {"*"}
        self.named: dict[str | int, Shape | None] = {_unescaped(s): below(s) for s in steps}


def below(shape: Shape | None, key: str | int) -> Shape | None:
    return shape and shape.named.get(key, shape.other)


def shape_of(layout: Layout) -> Shape | None:
    return _compiled(tuple(layout.items())) if layout else None


@lru_cache(256)
def _compiled(layout: tuple[tuple[str, str], ...]) -> Shape:
    return Shape([(pattern.split("/"), kind, pattern) for pattern, kind in layout])


def declared(histories: Iterable[str], cold: Iterable[str]) -> Layout:
    layout = {}
    for kind, patterns in ((COLD, cold), (HISTORY, histories)):
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            steps = pattern.removeprefix("/").split("/") if isinstance(pattern, str) else [""]
            if len(steps) > MAX_DEPTH or any(not s or ("*" in s and s != "*") for s in steps):
                raise InvalidValueError(
                    f"{pattern!r} is not a path pattern. Join keys with '/', and write '*' alone "
                    "for any one key or index, as in 'jobs/*/history'."
                )
            layout["/".join(steps)] = kind
    shape_of(layout)
    return layout


def extended(layout: Layout, more: Layout) -> Layout:
    """Patterns are only ever added, and a history stays one."""
    return layout | {text: kind for text, kind in more.items() if layout.get(text) != HISTORY}


def kind_of(stored: Stored, shape: Shape | None) -> str | None:
    """What `stored` refers to, or None if it is the value itself."""
    return shape.kind if shape and type(stored) is dict else None


def references(stored: Stored, shape: Shape | None) -> Iterator[Reference]:
    if kind_of(stored, shape):
        yield stored
    elif shape and type(stored) in DICTS:
        for key in stored if shape.other else filter(stored.__contains__, shape.named):
            yield from references(stored[key], below(shape, key))
    elif shape and shape.other and type(stored) in LISTS:
        for item in stored:
            yield from references(item, shape.other)


def path_text(path: Path) -> str:
    return "/".join(str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")
