"""What the buttons do. Each is one call of the public API."""

from perdure.display import typed_value
from perdure.errors import ConflictError, InvalidValueError
from perdure.plain import Json
from perdure.store import Store
from perdure.viewer.links import Fields


def perform(store: Store, target: Fields, text: str) -> None:
    text = text.replace("\r\n", "\n")  # as a form sends every newline
    match target["kind"], target["do"]:
        case "session", _:
            _on_session(store, target, text)
        case "run", _:
            _on_run(store, target, text)
        case "state", "accept":
            store.state(target["id"]).accept_losses()
        case other:
            raise InvalidValueError(f"There is no action {other!r:.160}.")


def _on_session(store: Store, target: Fields, text: str) -> None:
    session = store.session(target["id"], create=False).lane(target.get("lane", "main"))
    match target["do"]:
        case "approve":
            session.approve(target["call"])
        case "deny":
            session.deny(target["call"], text)
        case "resolve":
            session.resolve(target["call"], _required(text, "the call's result"))
        case "steer":
            session.steer(_required(text, "a message"))
        case "abort":
            flight = session.in_flight()
            if flight is None or flight.id != target.get("operation", flight.id):
                raise ConflictError("That work has ended already, so nothing was aborted.")
            session.abort()
        case other:
            raise InvalidValueError(f"A session has no action {other!r:.80}.")


def _on_run(store: Store, target: Fields, text: str) -> None:
    run = store.get_run(target["id"])
    match target["do"]:
        case "resolve":
            run.resolve(target["step"], result=_value(text))
        case "rerun":
            run.resolve(target["step"], retry=True)
        case "fail":
            run.resolve(target["step"], error=_required(text, "the error"))
        case "signal":
            run.signal(target["name"], _value(text))
        case "cancel":
            if not run.cancel():
                raise ConflictError("The run has ended already, so nothing was cancelled.")
        case "retry":
            if not run.retry():
                raise ConflictError("The run is no longer stopped, so there is nothing to retry.")
        case other:
            raise InvalidValueError(f"A run has no action {other!r:.80}.")


def _required(text: str, what: str) -> str:
    if not text.strip():
        raise InvalidValueError(f"Type {what} first.")
    return text


def _value(text: str) -> Json:
    try:
        return typed_value(text) if text.strip() else None
    except ValueError as error:
        raise InvalidValueError(f"This begins like JSON, but is not: {error}.") from None
