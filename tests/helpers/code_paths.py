"""A fixture that runs a test on each form of the inner loops."""

import contextlib
from unittest import mock

import pytest

from wds_tfrec.features import declared, field, words
from wds_tfrec.format import NATIVE, core, example, extents, fallback, frames, reader, records


@contextlib.contextmanager
def running_on(path):
    with contextlib.ExitStack() as stack:
        if path == "portable":
            core.loops.use_portable_code(True)
            stack.callback(core.loops.use_portable_code, False)
        elif path == "python":
            for module in example, extents, frames, reader, records:
                stack.enter_context(mock.patch.object(module, "loops", fallback))
            for module in declared, field, words:
                stack.enter_context(mock.patch.object(module, "NATIVE", False))
        yield


PATHS = ["fastest", "portable", "python"] if NATIVE else ["python"]


@pytest.fixture(params=PATHS, autouse=True)
def each_path(request):
    with running_on(request.param):
        yield request.param


def compiled_code_alone(path):
    """Where there is compiled code, it may not decline."""
    if path == "python":
        return contextlib.nullcontext()
    return mock.patch.object(
        declared.DeclaredParser, "_parse_one_by_one", side_effect=AssertionError
    )


def records_of(payloads, **place):
    return records.Records.of(list(payloads), **place)
