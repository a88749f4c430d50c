"""Commands and their results. A receipt is found by its key, and is never held in the fold."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from types import FunctionType
from typing import Any

from perdure import plain
from perdure.effects.values import Codec, Signature, fingerprint
from perdure.effects.values.converters import is_plain
from perdure.errors import ConflictError, UnknownOutcomeError
from perdure.ids import now_ms
from perdure.log import Record
from perdure.plain import Json, JsonObject
from perdure.state.draft import DraftDict, DraftHistory, DraftList
from perdure.state.fold import receipt_key
from perdure.state.patch import Path
from perdure.state.plan import Plan
from perdure.state.snapshot import Face, History
from perdure.state.source import Source

_codec: Callable[[Any], Codec] = lru_cache(256)(Codec)


def digest_of(command: Any) -> str:
    if command is None or isinstance(command, dict | list | tuple | str | int | float | Face):
        return fingerprint(plain.checked(command, "command"))
    return fingerprint(_codec(type(command)).dump(command, "command"))


def result_codec(handler: Callable[..., Any]) -> Codec | None:
    """None if the handler's results are plain data."""
    if type(handler) is FunctionType and "return" not in handler.__annotations__:
        return None
    return _returns(handler) if isinstance(handler, Hashable) else _returns.__wrapped__(handler)


@lru_cache(256)
def _returns(handler: Callable[..., Any]) -> Codec | None:
    codec = Signature(handler).returns
    return None if is_plain(codec.annotation) else codec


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


def outcome_of(result: Any, codec: Codec | None, plan: Plan) -> JsonObject:
    """`result` as a receipt holds it. Histories of the draft are noted by reference."""
    if codec:
        return {"result": codec.dump(result, "result")}
    histories: list[Json] = []

    def stripped(value: Any, path: Path) -> Any:
        if isinstance(value, DraftHistory) and value._editing is plan.editing:
            histories.append([list(path), plan.reference_to(value)])
            return None
        if len(path) <= plain.MAX_DEPTH:
            if type(value) is dict or type(value) is DraftDict:
                return {key: stripped(item, (*path, key)) for key, item in value.items()}
            if type(value) in (list, tuple, DraftList):
                return [stripped(item, (*path, index)) for index, item in enumerate(value)]
        return value

    has_histories = plan.editing.source.shape is not None
    data = plain.checked(stripped(result, ()) if has_histories else result, "result")
    return {"result": data, "histories": histories} if histories else {"result": data}


def result_of(outcome: JsonObject, codec: Codec | None, source: Source) -> Any:
    holder = [plain.checked(outcome["result"])]
    for path, reference in outcome.get("histories", ()):
        parent, step = holder, 0
        for following in path:
            parent, step = parent[step], following
        parent[step] = History(reference, source)
    return codec.load(holder[0], "result") if codec else holder[0]
