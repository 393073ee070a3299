"""Finds what a function takes from outside: globals, closures and the modules that it imports."""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def named_globals(function: FunctionType) -> dict[str, Any]:
    return _named(function.__code__, _GLOBAL_LOADS, vars(builtins) | function.__globals__)


def named_cells(function: FunctionType) -> dict[str, Any]:
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            cells[name] = cell.cell_contents
    return _named(code, _CELL_LOADS, cells)


def imported_modules(function: FunctionType) -> Iterator[str]:
    """A relative name starts with its dots."""
    for steps in _instructions(function.__code__):
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield "." * steps[place - 2].argval + step.argval


def _named(code: CodeType, loads: tuple[str, ...], scope: dict[str, Any]) -> dict[str, Any]:
    """By dotted name, so that `args.limit` does not bring in all else that `args` holds."""
    found = {}
    for steps in _instructions(code):
        for place, step in enumerate(steps):
            if step.opname in loads and step.argval in scope:
                name, value = step.argval, scope[step.argval]
                for load in takewhile(lambda s: s.opname in _ATTRIBUTE_LOADS, steps[place + 1 :]):
                    if not _holds(value, load.argval):
                        break
                    name, value = f"{name}.{load.argval}", getattr(value, load.argval)
                found[name] = value
    return found


def _holds(value: Any, name: str) -> bool:
    """Whether the attribute is stored, so that the rest of the value has no say in it."""
    if isinstance(value, ModuleType):
        return hasattr(value, name)
    if isinstance(value, type) or name not in getattr(value, "__dict__", ()):
        return False
    return inspect.getattr_static(value, name) is vars(value)[name]


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Of the code, and of each function, class or comprehension within it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
