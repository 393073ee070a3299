"""A digest of the user's functions, which tells whether stored counts were made by the same ones.

Mistaking a change for none loses data, while the opposite only costs time. So what can't be seen
in full has no fingerprint. Pickle would not do: it gives a function's name in place of its code,
and a set in the order of this process's hashes.
"""

from __future__ import annotations

import copyreg
import functools
import hashlib
import sys
from collections import ChainMap
from collections.abc import Iterable
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ..forking import cached_property
from .libraries import OUR_PACKAGE, release_of
from .named_values import imported_modules, named_cells, named_globals

_MOST_BYTES, _MOST_VALUES = 1 << 30, 1 << 20  # more would hold up the start for many seconds
_ATOMS = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes}
_OPAQUE = (eval, exec, globals, open, __import__)  # what they reach is not named in the code
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
# These say where a class was written, or are filled in as it is used.
_CLASS_NOISE = {
    *("__module__", "__doc__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
}


def fingerprint(value: Any) -> str | None:
    """Covers the code, defaults, closures, bound arguments and named globals of its functions.

    It is the same in every process. None means that there is no telling, and counts as changed.
    """
    try:
        return _Walk().digest(value).hex()
    except Exception:  # the user's objects may refuse in any way
        return None


class _Walk:
    """Digests a value from the digests of its parts, each of them once."""

    def __init__(self) -> None:
        # By id, with the value itself, so that no other takes that id meanwhile.
        self._seen = ChainMap[int, tuple[Any, bytes]]()
        self._depth = self._bytes = self._values = 0

    def digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return self._hashed(type(value).__name__, value if type(value) is bytes else [value])
        if id(value) not in self._seen:
            self._values += 1
            self._depth += 1
            self._seen[id(value)] = value, self._hashed("circle", [self._depth])
            kind, parts = self._parts(value)
            if not (isinstance(parts, bytes) or _are_atoms(parts)):
                kind, parts = f"digests of {kind}", b"".join(map(self.digest, parts))
            self._seen[id(value)] = value, self._hashed(kind, parts)
            self._depth -= 1
        return self._seen[id(value)][1]

    def _hashed(self, kind: str, content: bytes | list[Any]) -> bytes:
        data = content if isinstance(content, bytes) else ascii(content).encode()
        self._bytes += len(data)
        if self._bytes > _MOST_BYTES or self._values > _MOST_VALUES:
            raise OverflowError("too much to digest")
        digest = hashlib.blake2b(f"{kind}:".encode(), digest_size=16)
        digest.update(data)
        return digest.digest()

    def _parts(self, value: Any) -> tuple[str, bytes | list[Any]]:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, list(value)
        if kind in (dict, MappingProxyType):
            return "dict", [list(value), list(value.values())]
        if isinstance(value, (set, frozenset)):
            return "set", [kind, self._unordered(value), getattr(value, "__dict__", None)]
        if kind in (np.ndarray, np.memmap) or isinstance(value, torch.Tensor):
            return "array", [kind, *_array_parts(value)]
        if isinstance(value, FunctionType):
            return "function", _function_parts(value)
        if isinstance(value, CodeType):
            return "code", _code_parts(value)
        if isinstance(value, type):
            return "class", _class_parts(value)
        if isinstance(value, ModuleType):
            return "module", _module_parts(value)
        return "object", _object_parts(value)

    def _unordered(self, values: Iterable[Any]) -> list[Any]:
        if _are_atoms(values):
            return sorted(map(ascii, values))
        seen, digests = self._seen, []
        for value in values:
            self._seen = seen.new_child()  # or a circle's digest would depend on who came first
            digests.append(self.digest(value))
        self._seen = seen
        return sorted(digests)


def _are_atoms(values: Iterable[Any]) -> bool:
    return set(map(type, values)) <= _ATOMS


def _array_parts(array: Any) -> list[Any]:
    is_tensor = isinstance(array, torch.Tensor)
    if array.nbytes > _MOST_BYTES or (is_tensor and array.device.type != "cpu"):
        raise OverflowError("too costly to fetch")
    if is_tensor:
        data = array.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    else:
        data = array.tobytes() if array.dtype.kind in "biufcmMSU" else array.tolist()
    return [str(array.dtype), tuple(array.shape), data]


def _function_parts(function: FunctionType) -> list[Any]:
    module, outside = function.__globals__.get("__name__"), named_globals(function)
    bound = [function.__defaults__, function.__kwdefaults__, named_cells(function), vars(function)]
    if release := release_of(module):
        # The release stands for all that it calls. Its settings may have been changed since.
        settings = {name: value for name, value in outside.items() if _is_setting(name, value)}
        return [release, _place(module), function.__code__, bound, settings]
    imports = [release_of(name) for name in imported_modules(function)]
    if None in imports:
        raise TypeError("a module of the user's is imported only when the function runs")
    return [function.__code__, bound, outside, imports]


def _is_setting(name: str, value: Any) -> bool:
    values = value if type(value) in (list, tuple, set, frozenset) else [value]
    return not name.rpartition(".")[2].startswith("_") and _are_atoms(values)


def _code_parts(code: CodeType) -> list[Any]:
    """All but its name, its file and its line numbers."""
    return [
        sys.implementation.cache_tag,
        code.co_code,
        getattr(code, "co_exceptiontable", b""),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_consts,
    ]


def _class_parts(kind: type) -> list[Any]:
    module, name = kind.__module__, kind.__qualname__
    # A class that a library made for the user may claim to be the library's.
    is_fixed = not kind.__flags__ & _HEAP_TYPE or _looked_up(module, name) is kind
    if is_fixed and (release := release_of(module)):
        return [release, _place(module), name]
    body = {key: value for key, value in vars(kind).items() if key not in _CLASS_NOISE}
    return [kind.__name__, type(kind), kind.__bases__, body]


def _module_parts(module: ModuleType) -> list[Any]:
    if release := release_of(module.__name__):
        return [release, module.__name__]
    if not getattr(module, "__file__", "").endswith(".py"):
        raise TypeError("its code can't be seen")
    return [{name: value for name, value in vars(module).items() if not name.startswith("__")}]


def _object_parts(value: Any) -> list[Any]:
    if any(value is opaque for opaque in _OPAQUE):
        raise TypeError("there is no telling what it reads")
    if isinstance(value, MethodType):
        return [MethodType, value.__func__, value.__self__]
    if isinstance(value, (staticmethod, classmethod)):
        return [type(value), value.__func__]
    if isinstance(value, property):
        return [type(value), value.fget]
    if isinstance(value, (functools.cached_property, cached_property)):
        return [type(value), value.func]
    # What pickle would ask of it: a name, or a function with arguments, a state and items.
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if not isinstance(reduced, str):
        return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    if hasattr(value, "__wrapped__"):  # as by lru_cache
        return [type(value), value.__wrapped__]
    module = getattr(value, "__module__", None) or type(value).__module__
    if not (release := release_of(module)):
        raise TypeError("only its name can be seen")
    return [release, _place(module), reduced]


def _looked_up(module: str, name: str) -> Any:
    return functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )


def _place(module: Any) -> str:
    """Our own modules may move without a change to any count."""
    return OUR_PACKAGE if module.partition(".")[0] == OUR_PACKAGE else module
