"""The receipts of commands. Each is found by its key, and is never held in the fold."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from perdure import plain
from perdure.effects.values import Codec, fingerprint
from perdure.errors import ConflictError, UnknownOutcomeError
from perdure.ids import now_ms
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.state.fold import receipt_key
from perdure.state.snapshot import Face
from perdure.state.source import Source

_codec: Callable[[Any], Codec] = lru_cache(256)(Codec)


def digest_of(command: Any) -> str:
    if command is None or isinstance(command, dict | list | tuple | str | int | float | Face):
        return fingerprint(plain.checked(command, "command"))
    return fingerprint(_codec(type(command)).dump(command, "command"))


def earlier_receipt(source: Source, id: str, digest: str) -> Record | None:
    where, receipt = source.view.stream.where, source.view.find(receipt_key(id))
    if receipt is None and source.fold.lost:
        raise UnknownOutcomeError(
            f"A repair of {where} lost records, and the receipt of {id!r} may have been one of "
            "them. Check the document, then call accept_losses() to take new commands again."
        )
    if receipt and receipt["digest"] not in (digest, None):
        raise ConflictError(
            f"The id {id!r} was already used for another command on {where}. "
            "Give each command an id of its own."
        )
    return receipt


def receipt_of(id: str, digest: str | None, version: int, outcome: JsonObject) -> Record:
    receipt = {"type": "receipt", "version": version, "at": now_ms(), "id": id, "digest": digest}
    return receipt | outcome
