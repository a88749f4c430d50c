"""Where an export goes: a file that appears whole or not at all, a pipe, or a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from perdure.cli.output.terminal import inert
from perdure.errors import InvalidValueError, StorageError


@contextmanager
def destination(name: str | None, store_location: str) -> Iterator[BinaryIO]:
    if name not in (None, "-"):
        try:
            with _file(Path(name or ""), Path(store_location).resolve()) as file:
                yield file
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StorageError(f"Could not write {name}: {error.strerror or error}.") from error
    elif sys.stdout.isatty():
        yield (buffer := BytesIO())
        sys.stdout.write(inert(buffer.getvalue().decode(errors="replace"), lines=True))
    else:
        yield sys.stdout.buffer


@contextmanager
def _file(path: Path, store: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # such as a named pipe
        with path.open("wb") as file:
            yield file
        return
    from tempfile import mkstemp

    path = path.resolve()
    if store in path.parents[1:]:
        raise InvalidValueError(f"{path} is inside the store. Export to another folder.")
    descriptor, staged = mkstemp(dir=path.parent, prefix=".perdure-")
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(staged, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(staged)
