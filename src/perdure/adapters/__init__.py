"""One adapter for each agent framework. Each is imported on demand and needs its own extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.errors import MissingExtraError


@contextmanager
def needing(extra: str, adapter: str) -> Iterator[None]:
    """Around an adapter's imports. A framework that is too old fails them too."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError.naming(extra, adapter) from error
