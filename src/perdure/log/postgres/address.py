"""A store's URL, taken apart. No part of a bad one is quoted, since any might be a password."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from perdure.errors import InvalidValueError

# Unless the URL says otherwise: notice a silent network in seconds, not in hours.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "perdure",
}
_URL = re.compile(r"(postgres(?:ql)?://(?:(?![^@/]*\?\w+=)[^@/]*@)?[^@?]*)(?:\?([^@]*))?")
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
_RANGES = {"lease_seconds": (0.1, 86_400), "retry_seconds": (0, 86_400), "pool_size": (2, 1000)}


class Settings(msgspec.Struct, frozen=True):
    """Each is set by a parameter of the URL with `perdure_` before its name."""

    schema: str = "perdure"
    lease_seconds: float = 10
    retry_seconds: float = 30
    pool_size: float = 10


class Address:
    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url.strip())
        if parts is None or "\0" in url:
            raise _malformed()
        ours, theirs = {}, []
        for pair in filter(None, (parts[2] or "").split("&")):
            name, _, value = pair.partition("=")
            if name.startswith("perdure_"):
                ours[name.removeprefix("perdure_")] = unquote(value)
            else:
                theirs.append(pair)
        given = _parsed(f"{parts[1]}?{'&'.join(theirs)}")
        if given is None or not re.fullmatch(r"[\d,]*", given.get("port", "")):
            raise _malformed()
        self.settings = Settings(**{name: _setting(name, text) for name, text in ours.items()})
        self.parameters = _DEFAULTS | given | {"client_encoding": "utf8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        self.shown = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
        if "schema" in ours:
            self.shown += f"?perdure_schema={self.settings.schema}"


def _parsed(url: str) -> dict[str, Any] | None:
    with suppress(psycopg.Error, UnicodeError):
        return conninfo_to_dict(url)
    return None


def _setting(name: str, text: str) -> Any:
    if name == "schema":
        if _SCHEMA.fullmatch(text):
            return text
        raise InvalidValueError(
            "perdure_schema must be at most 63 lower-case letters, digits and underscores, "
            "and start with neither a digit nor pg_."
        )
    if name not in _RANGES:
        known = ", ".join(f"perdure_{field}" for field in Settings.__struct_fields__)
        raise InvalidValueError(f"The URL has an unknown perdure_ parameter. These exist: {known}.")
    low, high = _RANGES[name]
    with suppress(ValueError):
        if low <= float(text) <= high:
            return float(text)
    raise InvalidValueError(f"perdure_{name} must be a number from {low} to {high}.")


def _malformed() -> InvalidValueError:
    return InvalidValueError(
        "The store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or has "
        "a parameter that PostgreSQL does not know. In a name or a password, write @ as %40, "
        "/ as %2F, & as %26, % as %25 and a space as %20."
    )
