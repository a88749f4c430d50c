from __future__ import annotations

import enum
import os
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

from perdure import InvalidValueError
from perdure.effects.values import Codec, Signature, fingerprint
from perdure.plain import decode, encode


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Page:
    url: str
    tags: set[str] = field(default_factory=set)


@dataclass
class Scan(Page):
    dpi: int = 300


@dataclass
class Failure:
    reason: str


@dataclass
class Tree:
    children: list[Tree]


class Point(NamedTuple):
    x: int
    y: float


class Row(TypedDict):
    day: date


class Order(pydantic.BaseModel, strict=True):
    total: Decimal = pydantic.Field(alias="Total")
    at: datetime
    tags: set[str] = set()


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Basket:
    order: Order


class Renamed(msgspec.Struct, rename="camel"):
    all_tags: frozenset[int]


ORDER = Order(Total=Decimal("1.10"), at=datetime(2030, 1, 2, tzinfo=UTC), tags={"a", "b"})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "nul \0 and half an emoji \ud83d"),
        (int, 2**80),
        (None, None),
        (Any, {"b": [1, 2.5, None], "a": {}}),
        (bytes, b"\xff\0"),
        (Decimal, Decimal("1.10")),
        (timedelta, timedelta(days=1, microseconds=1)),
        (UUID, UUID(int=7)),
        (Path, Path("a/b")),
        (Colour, Colour.RED),
        (Literal["a", 1], 1),
        (tuple[int, str], (1, "a")),
        (dict[int, date], {2: date(2030, 1, 2), 1: date(2030, 1, 1)}),
        (Page, Page("\ud83d", {"x", "y"})),
        (list[Page | Scan | Failure], [Failure("no"), Scan("s"), Page("p")]),
        (Tree, Tree([Tree([])])),
        (Point, Point(1, 2.0)),
        (Row, {"day": date(2030, 1, 2)}),
        (Order, ORDER),
        (list[Order | None], [ORDER, None]),
        (Basket, Basket(ORDER)),
        (Renamed, Renamed(frozenset({1, 2}))),
    ],
)
def test_a_value_comes_back_as_it_went_in(annotation, value):
    codec = Codec(annotation)
    back = codec.load(decode(encode(codec.dump(value, "it"))))
    assert back == value
    assert type(back) is type(value)
    assert isinstance(codec.schema(), dict)


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (float, float("nan"), "it"),
        (Point, Point(1, float("inf")), "it[1]"),
        (Any, {"a": {1: "x"}}, "it.a[1]"),
        (Any, [Page("p")], "it[0]"),
        (int, "1", "it"),
        (int, True, "it"),
        (None, 0, "it"),
        (list[int], [1, "2"], "it[1]"),
        (Page, Page(7), "it.url"),
        (Page, Scan("s"), "it"),
        (date, "2030-01-02", "it"),
        (tuple[Any, ...], (date(2030, 1, 2),), "it[0]"),
        (Login, Login(password="hunter2"), "it.password"),
        (Page, object(), "it"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_path(annotation, value, path):
    with pytest.raises(InvalidValueError) as refused:
        Codec(annotation).dump(value, "it")
    assert refused.value.path == path
    assert "hunter2" not in str(refused.value)


def test_loading_gives_a_private_copy():
    data = {"a": [1]}
    for annotation in (Any, dict[str, Any]):
        Codec(annotation).load(data)["a"].append(2)
    assert data == {"a": [1]}


def test_fingerprints_ignore_the_order_of_keys_and_nothing_else():
    assert fingerprint({"a": 1, "b": "\ud83d"}) == fingerprint({"b": "\ud83d", "a": 1})
    assert len({fingerprint(x) for x in ([1, 2], [2, 1], 1, True, "1", {"a": 1})}) == 6


def test_sets_are_dumped_in_the_same_order_by_every_process():
    script = (
        "import dataclasses; from perdure.effects.values import Codec\n"
        "Box = dataclasses.make_dataclass('Box', [('tags', dict[str, set[frozenset[str]]])])\n"
        "print(Codec(Box).dump(Box({'k': {frozenset('abcdef'), frozenset('uvwxyz')}})))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(printed) == 1


def search(query: str, /, page: Page, limit: Annotated[int, "How many"] = 5, *, tree: Tree = None):
    """Look something up.

    Args:
        query: What to look for.
    """
    return query, page, limit


def test_arguments_go_to_json_and_back():
    signature = Signature(search)
    arguments = signature.dump(("q",), {"page": Page("p")})
    assert arguments == signature.dump(("q", Page("p")), {})
    assert arguments == {"query": "q", "page": {"url": "p", "tags": []}}
    assert signature.bind(arguments)() == ("q", Page("p"), 5)


def test_variadic_arguments_and_local_types():
    @dataclass
    class Local:
        n: int

    def fn(first: Local, *more: date, **named: Decimal) -> Local:
        return first, more, named

    signature = Signature(fn)
    arguments = signature.dump((Local(1), date(2030, 1, 2)), {"x": Decimal(2)})
    assert signature.bind(arguments)() == (Local(1), (date(2030, 1, 2),), {"x": Decimal(2)})
    assert signature.returns.load({"n": 2}) == Local(2)


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ({"query": "q"}, "page"),
        ({"query": "q", "page": {"url": "p"}, "other": 1}, "other"),
        ({"query": "q", "page": {"url": 1}}, "page.url"),
    ],
)
def test_bad_arguments_are_named(arguments, path):
    with pytest.raises(InvalidValueError, match=path) as refused:
        Signature(search).bind(arguments)
    assert refused.value.path == path


def test_the_schema_describes_each_parameter():
    signature = Signature(search)
    schema = signature.schema()
    assert signature.description == "Look something up."
    assert schema["required"] == ["query", "page"]
    assert schema["properties"]["query"] == {"type": "string", "description": "What to look for."}
    assert schema["properties"]["limit"]["description"] == "How many"
    assert schema["properties"]["page"]["properties"]["url"] == {"type": "string"}
    assert list(schema["$defs"]) == ["Tree"]


def test_an_annotation_that_cannot_be_resolved_is_reported_at_first_use():
    def fn(x: Missing): ...  # noqa: F821

    signature = Signature(fn)
    with pytest.raises(InvalidValueError, match="Missing"):
        signature.dump((1,), {})
