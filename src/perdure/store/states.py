"""The part of `Store` that concerns shared state."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from perdure import plain
from perdure.effects.values import Codec
from perdure.errors import ConflictError, InvalidValueError
from perdure.log import Log, Moved, Query, Summary
from perdure.state import State, transfer
from perdure.state.fold import STATES
from perdure.state.handle import checked_seconds
from perdure.state.layout import declared
from perdure.state.transaction import Options, new_header, seeded
from perdure.store.arguments import checked_limit, checked_prefix
from perdure.waiting import twin


class States:
    log: Log

    def state(
        self,
        name: str,
        initial: Mapping[str, Any] | None = None,
        *,
        histories: Iterable[str] = (),
        cold: Iterable[str] = (),
        schema: Any = None,
        timeout: float = 30,
        hold: float = 60,
    ) -> State:
        """A shared document. It reads as `initial` until its first commit, which creates it.

        `histories` and `cold` are path patterns such as "jobs/*/history", and the store remembers
        them. `schema` is a type that each commit must fit. A transaction waits up to `timeout`
        seconds for its turn, and keeps other writers out for up to `hold` seconds.
        """
        document = plain.checked(
            {} if initial is None else initial, "initial", plain.MAX_BATCH_BYTES
        )
        if type(document) is not dict:
            raise InvalidValueError(f"initial must be a dict, not {type(initial).__name__}.")
        options = Options(
            document,
            declared(histories, cold),
            None if schema is None else Codec(schema),
            checked_seconds(timeout, "timeout"),
            checked_seconds(hold, "hold"),
        )
        return State(self.log.journal(STATES, name), options)

    def states(self, *, prefix: str = "", limit: int | None = None) -> list[Summary]:
        """The stored states, last changed first. `details` has version, oldest and commands."""
        query = Query(prefix=checked_prefix(prefix), limit=checked_limit(limit))
        return self.log.summaries(STATES, query)

    def import_state(
        self,
        name: str,
        source: str | os.PathLike[str] | Mapping[str, Any],
        *,
        histories: Iterable[str] = (),
        cold: Iterable[str] = (),
        receipts: str | None = transfer.RECEIPTS,
    ) -> State:
        """Create a state, whole or not at all, from a JSON file or a mapping.

        `receipts` names the top-level key that holds the receipts of earlier commands.
        """
        journal, layout = self.log.journal(STATES, name), declared(histories, cold)
        whole = transfer.read_file(source) if isinstance(source, str | os.PathLike) else source
        document, earlier = transfer.split_receipts(whole, receipts)
        records = seeded(journal, journal.view, document, layout).pending
        try:
            journal.create(new_header(layout), [*records, *earlier])
        except Moved:
            raise ConflictError(
                f"There is already a state named {name!r}, and it was left as it is. "
                "Import under another name, or delete that state first."
            ) from None
        return self.state(name)

    astates, aimport_state = twin(states), twin(import_state)
