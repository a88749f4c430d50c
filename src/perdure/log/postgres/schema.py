"""Finds out whether a store's tables are there, and makes them."""

from importlib.resources import files
from typing import Any

from psycopg import Connection, errors

from perdure.errors import VersionError
from perdure.log.postgres.wire import execute

VERSION = 1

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


def is_installed(connection: Connection[Any], name: str, where: str) -> bool:
    table = f'"{name}".version'
    ours = b"select from pg_attribute where attrelid = to_regclass($1) and attname = 'perdure'"
    if not execute(connection, ours, [table]).ntuples:
        return False
    found = execute(connection, f"select max(perdure) from {table}".encode(), None)
    if int(found.get_value(0, 0) or 0) > VERSION:
        raise VersionError(
            f"{where} has a newer schema than this perdure reads, and was left as it is. "
            "Upgrade perdure."
        )
    return True


def install(connection: Connection[Any], name: str, where: str) -> None:
    """Of several processes that try at once, one succeeds and the others find its work."""
    script = files(__package__).joinpath("schema.sql").read_text("utf-8")
    script = _PRELUDE.format(name=name) + script.replace("perdure.", f'"{name}".')
    try:
        execute(connection, f'{script}\nselect "{name}".durably()'.encode(), None)
    except _TAKEN as error:
        if not is_installed(connection, name, where):
            raise VersionError(
                f"The schema {name} of {where} is in use by another program, and was left as it "
                f"is: {error.diag.message_primary}. Name another with ?perdure_schema=NAME."
            ) from None
