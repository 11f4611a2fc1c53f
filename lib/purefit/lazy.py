"""Packages whose names load on first use, so that the command line's help need not wait for torch."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any


def defer(package: str, *, namesakes: tuple[str, ...]) -> None:
    """Give `package` the names of its module `api`. `namesakes` are functions that hide their own modules."""

    def api() -> ModuleType:
        return importlib.import_module(f"{package}.api")

    class Package(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name == "__all__":
                return api().__all__
            public = name.isidentifier() and not name.startswith("_")
            if public and name not in namesakes and importlib.util.find_spec(f"{package}.{name}"):
                return importlib.import_module(f"{package}.{name}")
            if not public or name not in api().__all__:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            vars(self).update({one: getattr(api(), one) for one in api().__all__})
            return vars(self)[name]

        def __setattr__(self, name: str, value: Any) -> None:
            if not (name in namesakes and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*super().__dir__(), *api().__all__})

    sys.modules[package].__class__ = Package
