"""The log in PostgreSQL."""

from perdure.errors import MissingExtraError

try:
    import psycopg_pool  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("postgres", "A store in PostgreSQL") from error

from perdure.log.postgres.log import PostgresLog

__all__ = ["PostgresLog"]
