"""Lets one slow launch serve many tests: each scenario's result, or its error, as JSON."""

import warnings

import wds_tfrec

_OURS = wds_tfrec.__path__[0]


def error_of(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def with_our_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, [str(each.message) for each in caught if each.filename.startswith(_OURS)]
