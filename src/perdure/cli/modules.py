"""Imports the module that the user named. A name from a record is never imported."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from types import ModuleType

from perdure.errors import NotFoundError, PerdureError


def load(name: str) -> ModuleType:
    """A module that the current folder can import, or a .py file."""
    is_file = name.endswith(".py") or os.sep in name
    if is_file and not os.path.isfile(name):
        raise NotFoundError(f"There is no file {name}.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
    try:
        return _load_file(Path(name).absolute()) if is_file else import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise NotFoundError(
                f"There is no module {name!r} here. Run this in its folder, or name its .py file."
            ) from None
        raise PerdureError(f"Could not import {name}: {described(error)}") from error


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def described(error: BaseException) -> str:
    """An error of the user's code, with the last place that it passed there."""
    ours = (str(Path(__file__).parent.parent), "<", os.path.dirname(os.__file__))
    frames = [f for f in extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def suggested(name: str | None) -> str:
    """A record's module is worth suggesting only if it is a file under the current folder."""
    parts = (name or "").split(".")
    is_here = all(map(str.isidentifier, parts)) and os.path.isfile(os.path.join(*parts) + ".py")
    return name if name and is_here and name != "__main__" else "MODULE"
