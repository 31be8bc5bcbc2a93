"""A digest of the user's Python code, for functions that cannot be lowered to a program."""

import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from amm_jax.digest import digest

_PLAIN = (bool, int, float, str, bytes, Path, type(None))
_BOOKKEEPING = {"__firstlineno__", "__slotnames__"}


@functools.cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*(Path(folder).resolve() for folder in folders), Path(__file__).resolve().parents[1]]


def _own_file(module: ModuleType | None) -> Path | None:
    """Its source, unless it is part of an installed library."""
    file = getattr(module, "__file__", None)
    if not isinstance(file, str) or not file.endswith(".py") or not Path(file).is_file():
        return None
    path = Path(file).resolve()
    return None if any(map(path.is_relative_to, _library_folders())) else path


def _names(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names, inner))


class _Reader:
    """Lists what a value is made of. Installed libraries count by name alone."""

    def __init__(self) -> None:
        self.parts: list[object] = []
        self._seen: dict[int, object] = {}

    def add(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self.parts.append(repr(value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._inside(value):
                self.add(part)

    def _inside(self, value: object) -> Iterator[object]:
        if isinstance(value, ModuleType):
            yield from self._of_module(value)
        elif isinstance(value, FunctionType | type):
            yield from self._of_definition(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(item for item in map(repr, value))
        elif hasattr(value, "__array__"):
            array = value.detach().cpu().float() if hasattr(value, "detach") else value
            yield digest(np.asarray(array))
        elif _is_users(type(value)) or type(value).__name__.endswith("Namespace"):
            yield from (type(value), getattr(value, "__dict__", None))
        elif hasattr(value, "state_dict"):
            yield from (type(value), value.state_dict())
        else:
            yield from (type(value), getattr(value, "__wrapped__", None))

    def _of_module(self, module: ModuleType) -> Iterator[object]:
        """Its text, its plain settings, and the user's other modules that it uses."""
        file = _own_file(module)
        if file is None:
            return
        yield file.read_bytes()
        for name, value in list(vars(module).items()):
            if isinstance(value, ModuleType):
                yield value
            elif isinstance(value, FunctionType | type):
                yield sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
            elif name.isupper() and isinstance(value, int | float):  # say, from the environment
                yield (name, value)

    def _of_definition(self, value: FunctionType | type) -> Iterator[object]:
        yield value.__qualname__
        in_script = value.__module__ == "__main__"
        if not in_script:
            yield sys.modules.get(value.__module__)
        if isinstance(value, type):
            if in_script:
                yield value.__bases__
                yield {name: v for name, v in vars(value).items() if name not in _BOOKKEEPING}
        elif _is_users(value):
            yield (value.__defaults__, value.__kwdefaults__)
            yield inspect.getclosurevars(value).nonlocals
            if in_script:  # or in a notebook, which has no file
                used = sorted(_names(value.__code__) & value.__globals__.keys())
                yield (value.__code__, {name: value.__globals__[name] for name in used})
        else:
            yield getattr(value, "__wrapped__", None)


def _is_users(definition: FunctionType | type) -> bool:
    name = definition.__module__
    return name == "__main__" or _own_file(sys.modules.get(name)) is not None


def source_digest(function: object) -> str:
    """Of its file, the user's modules that this imports, its defaults and what it closes over."""
    reader = _Reader()
    reader.add(function)
    return digest(reader.parts)
