"""Takes the user's functions to spawned workers, lambdas and local ones too."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from multiprocessing import context
from typing import Any

import cloudpickle


def pickled(value: Any) -> bytes:
    kind = _ForWorker if context.get_spawning_popen() else cloudpickle.Pickler
    kind(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _ForWorker(cloudpickle.Pickler):
    """A class of the main script arrives under its name there, and not as a nameless copy.

    Pickle could not send the instances of a copy back, and a stock DataLoader would wait for ever.
    """

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_copied_class = isinstance(value, type) and reduced is not NotImplemented
        name = value.__qualname__ if is_copied_class else ""
        if not (name and vars(sys.modules["__main__"]).get(name) is value):
            return reduced
        make, arguments, *attributes = reduced
        return _class_of_script, (name, make, arguments), *attributes


def _class_of_script(name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> Any:
    """The worker's own, if its import of the script made one. Pickle then sets its attributes."""
    return vars(sys.modules["__main__"]).setdefault(name, make(*arguments))
