"""Whose code a module is: the user's, or a library's."""

import functools
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Any, Literal, TypeAlias

Origin: TypeAlias = Literal["python", "framework", "library", "user"]

# Their globals hold no setting of the user's. torch works out symbolic shapes with the last two.
_FRAMEWORK = {"purefit", "torch", "numpy", "optree", "sympy", "mpmath"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@functools.cache
def _origin(name: str, file: str | None) -> Origin:
    package = name.partition(".")[0]
    if package in _FRAMEWORK:
        return "framework"
    if file is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts):
        return "library"
    standard = file is None or Path(file).is_relative_to(_STANDARD_LIBRARY)
    return "python" if standard and package in sys.stdlib_module_names else "user"


def of_namespace(names: dict[str, Any]) -> Origin:
    """That of a module's globals."""
    name = names.get("__name__")
    if isinstance(name, str) and name.startswith("namedtuple_"):
        return "python"
    return _origin(name if isinstance(name, str) else "", names.get("__file__"))


def of_class(kind: type) -> Origin:
    name = str(kind.__module__)
    return _origin(name, getattr(sys.modules.get(name), "__file__", None))


def users_line(frame: FrameType | None) -> str | None:
    """The innermost line of the user's on the stack, as `file:number`."""
    while frame is not None and of_namespace(frame.f_globals) != "user":
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
