"""`open` and `Store`, which wire the parts together."""

import os
from typing import TYPE_CHECKING, Self

from perdure.errors import InvalidValueError
from perdure.log import Log
from perdure.log.files import FileLog
from perdure.store.runs import Runs
from perdure.store.sessions import Sessions
from perdure.store.states import States
from perdure.waiting import twin

if TYPE_CHECKING:
    from perdure.store.attention import Item
    from perdure.store.search import Hit


class Store(Sessions, Runs, States):
    """Sessions, runs and shared state on one log. Safe to share between threads."""

    def __init__(self, log: Log, keep_runs: int | None = None) -> None:
        self.log, self.keep_runs = log, keep_runs

    def attention(self) -> "list[Item]":
        """All that waits for a person, the most urgent first, each with what would settle it."""
        from perdure.store.attention import attention

        return attention(self)

    def search(self, text: str, limit: int | None = 50) -> "list[Hit]":
        """The entries of sessions and the records of runs that have every word of `text`."""
        from perdure.store.search import search

        return search(self, text, limit)

    aattention, asearch = twin(attention), twin(search)

    def close(self) -> None:
        self.log.close()

    aclose = twin(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"Store({self.log.location!r})"


def open(location: str | os.PathLike[str] | None = None, *, keep_runs: int | None = None) -> Store:
    """Open a folder or a `postgresql://` URL: by default $PERDURE_STORE, else `./.perdure`.

    The store is created by its first write.
    """
    location = os.fspath(location or os.environ.get("PERDURE_STORE") or ".perdure")
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return Store(FileLog(location), keep_runs)
    if scheme not in ("postgresql", "postgres"):
        raise InvalidValueError(
            f"A store is a folder or a postgresql:// URL, not a {scheme[:40]}:// URL."
        )
    from perdure.log.postgres import PostgresLog

    return Store(PostgresLog(location), keep_runs)
