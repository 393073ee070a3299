"""The form of a sample or a batch: its keys in their order and its dtypes, at any depth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

# A dict or tuple of forms, a list of the form of its items, the name of a dtype, or None where
# the value does not tell.
Form = Any


def form_of(value: Any) -> Form:
    if isinstance(value, dict):
        return {key: form_of(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(map(form_of, value))
    if isinstance(value, list):
        return [form_of(value[0])] if value else None
    if isinstance(value, (str, bytes)):
        return "str" if isinstance(value, str) else "bytes"
    return str(value.dtype).removeprefix("torch.") if hasattr(value, "dtype") else None


def differences(one: Form, other: Form, path: str = "", in_list: bool = False) -> Iterator[str]:
    """In words. The dicts in a list are not joined, so they may differ in their keys."""
    if one is None or other is None or one == other:
        return
    if isinstance(one, list) or isinstance(other, list):
        one, other = (form[0] if isinstance(form, list) else form for form in (one, other))
        yield from differences(one, other, path, True)
    elif isinstance(one, dict) and isinstance(other, dict):
        if not in_list and (lone := one.keys() ^ other.keys()):
            yield f"only one has {sorted(_under(path, key) for key in lone)}"
        for key in one:
            yield from differences(one[key], other.get(key), _under(path, key), in_list)
    elif isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        for place, pair in enumerate(zip(one, other, strict=True)):
            yield from differences(pair[0], pair[1], _under(path, f"item {place}"), in_list)
    else:
        name = repr(path) if path else "the sample"
        yield f"{name} is {_in_words(one)} in one and {_in_words(other)} in the other"


def in_order_of(form: Form, value: Any) -> Any:
    """The value, with the keys of its dicts in that order. Keys that the form lacks come last."""
    if type(value) is dict and isinstance(form, dict):
        return dict.fromkeys(key for key in form if key in value) | {
            key: in_order_of(form.get(key), inner) for key, inner in value.items()
        }
    if not _holds_dicts(form):
        return value
    if type(value) is list and isinstance(form, list):
        return [in_order_of(form[0], inner) for inner in value]
    if type(value) is tuple and isinstance(form, tuple) and len(value) == len(form):
        return tuple(map(in_order_of, form, value))
    return value


def _holds_dicts(form: Form) -> bool:
    if isinstance(form, (list, tuple)):
        return any(map(_holds_dicts, form))
    return isinstance(form, dict)


def _under(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def _in_words(form: Form) -> str:
    if isinstance(form, tuple):
        return f"a tuple of {len(form)}"
    return "a dict" if isinstance(form, dict) else str(form)
