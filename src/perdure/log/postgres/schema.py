"""Finds out whether a store's tables are there, and makes them."""

from importlib.resources import files

from psycopg import errors

from perdure.errors import VersionError
from perdure.log.postgres.wire import Wire

VERSION = 1
_PARTS = ("tables", "reading", "writing", "leases")

# `create schema if not exists` would need the privilege to create one even if it exists.
_PRELUDE = """
set local client_min_messages = error;
select pg_advisory_xact_lock(hashtextextended('perdure {name}', 0));
do $$ begin
    if not exists(select from pg_namespace where nspname = '{name}') then
        create schema "{name}";
    end if;
end $$;
"""
_TAKEN = (
    errors.DuplicateSchema,
    errors.DuplicateTable,
    errors.DuplicateFunction,
    errors.DuplicateObject,
    errors.UniqueViolation,
)


def is_installed(wire: Wire, name: str, where: str) -> bool:
    table = f'"{name}".version'
    ours = f"attrelid = to_regclass('{table}') and attname = 'perdure'"
    if not wire.script(f"select from pg_attribute where {ours}").ntuples:
        return False
    found = wire.script(f"select max(perdure) from {table}")
    if int(found.get_value(0, 0) or 0) > VERSION:
        raise VersionError(
            f"{where} has a newer schema than this perdure reads, and was left as it is. "
            "Upgrade perdure."
        )
    return True


def install(wire: Wire, name: str, where: str) -> None:
    """Of several processes that try at once, one succeeds and the others find its work."""
    folder = files(__package__) / "sql"
    script = "".join((folder / f"{part}.sql").read_text("utf-8") for part in _PARTS)
    script = _PRELUDE.format(name=name) + script.replace("perdure.", f'"{name}".')
    try:
        wire.script(f'{script}\nselect "{name}".durably()')
    except _TAKEN as error:
        if not is_installed(wire, name, where):
            raise VersionError(
                f"The schema {name} of {where} is in use by another program, and was left as it "
                f"is: {error.diag.message_primary}. Name another with ?perdure_schema=NAME."
            ) from None
