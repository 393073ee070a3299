"""Writes the `features=` declaration that fits all records of a survey."""

from __future__ import annotations

from ..errors import printable
from ..format.example import LIST_PREFIX
from ..images.pixels import RESCALED
from .content import Content
from .survey import Profile, RawArray, Survey, raw_array, varying_array_dtype

_RESERVED = ("__key__", "__url__", "__mask__")
# The types of picture whose values each mode keeps. The first that keeps all is declared.
_KEPT_BY_MODE = {
    "L": {"1", "L"},
    "mask": {"P", "P with alpha"},
    "RGB": {"1", "L", "P", "RGB"},
    "RGBA": {"1", "L", "P", "RGB", "LA", "P with alpha", "RGBA"},
    "mask16": {"L", "1 x uint16", "1 x int8", "1 x int16", "1 x int32"},
}
# The Object Detection API has one value for each object under this, and none where there are none.
_OBJECTS = "image/object/"
_LARGEST_SIDE = 16384
_FEWEST_FOR_LENGTH = 20  # In a smaller sample, lists may well be equally long by chance.


def declare(survey: Survey, is_complete: bool) -> str:
    """Python source. Text from the data appears only inside string literals."""
    lines, shapes, categorical = [], survey.stated_shapes(), survey.categorical()
    for profile in survey.in_order():
        key = profile.name
        if profile.is_list and (
            (False, key) in survey.profiles or key.startswith(LIST_PREFIX) or key in _RESERVED
        ):
            key = LIST_PREFIX + key
        if len(profile.kinds) != 1:
            kinds = " and ".join(sorted(profile.kinds))
            lines.append(f"# {literal(key)} is left out: it holds {kinds or 'no values'}")
        elif key in _RESERVED or (profile.is_list and (False, key) in survey.profiles):
            lines.append(f"# {literal(key)} is left out: the name is taken")
        else:
            is_optional = profile.present < survey.examples
            call, remark = _declare_one(
                profile,
                raw_array(profile, shapes),
                is_optional,
                is_complete,
                profile in categorical,
            )
            lines.append(f"{literal(key)}: {call}," + (f"  # {remark}" if remark else ""))
    if all(line.startswith("#") for line in lines):
        return "\n".join([*lines, "features = None"])
    body = "".join(f"    {line}\n" for line in lines)
    return f"import wds_tfrec as wt\n\nfeatures = {{\n{body}}}"


def literal(text: str) -> str:
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _declare_one(
    profile: Profile, raw: RawArray | None, is_optional: bool, is_complete: bool, embeds: bool
) -> tuple[str, str]:
    (dtype,), content, length = profile.kinds, profile.content, profile.lengths.only
    if is_objects := profile.name.startswith(_OBJECTS) and not profile.is_list:
        length, is_optional = None, True
    is_settled = is_complete or profile.present >= _FEWEST_FOR_LENGTH
    # As TensorFlow's tools store a missing number.
    if profile.lengths.ends == [0, 1] and is_settled and not (is_objects or profile.is_list):
        length, is_optional = 1, True
    shape: tuple[int, ...] | None
    shape = () if length == 1 else (length,) if length and is_settled else (-1,)
    encoding = default = remark = ""
    if dtype == "bytes" and content.kind == "text":
        # One stray byte among the records that weren't read would end a training run.
        dtype, remark = ("str", "") if is_complete else ("bytes", 'or "str", if all is UTF-8')
    elif dtype == "bytes" and length == 1 and (profile.is_list or not is_optional):
        if content.kind == "picture" and not profile.is_list:
            return _declare_image(content, is_complete)
        if content.kind == "tensor" and len(content.types) == 1:
            (dtype,), encoding, shape = content.types, "tensor", None
            if len(content.shapes) == 1:
                (spans,) = content.shapes.values()
                shape = tuple((span.only or -1) if is_settled else -1 for span in spans)
        elif raw or (content.kind == "zlib" and not content.file_formats):
            dtype, shape = raw or (varying_array_dtype(profile) or "uint8", (-1,))
            shape = shape if is_settled or len(shape) > 1 else (-1,)
            encoding, remark = "zlib" if content.kind == "zlib" else "raw", "check the dtype"
    if dtype == "bytes" and not remark and content.file_formats:
        remark = " or ".join(content.file_formats) + (" in zlib" if content.kind == "zlib" else "")
    if dtype == "bytes" and not remark and length == 1 and (guess := varying_array_dtype(profile)):
        way = "zlib" if content.kind == "zlib" else "raw"
        remark = f'if it is an array, perhaps "{guess}", (-1,), encoding="{way}"'
    if is_optional:
        default = "[]" if profile.is_list or shape else _stand_in(profile, dtype)
        if default == "[]" and not profile.is_list:
            shape = (-1,)
    remarks = [remark]
    # These lose or reshape what is stored, so they are only suggested.
    if not (encoding or profile.is_list or content.file_formats):
        if embeds:
            remarks.append(f"to embed it, add hash_buckets={profile.categories.buckets:_}")
        if shape == (-1,) and (embeds or dtype in ("int64", "float32")):
            remarks.append("to batch it, add ragged=True or .pad_to({key: length})")
    parts = [
        literal(dtype),
        "" if shape == () else str(shape),
        default and f"default={default}",
        encoding and f"encoding={literal(encoding)}",
        "sequence=True" if profile.is_list else "",
    ]
    return f"wt.Feature({', '.join(filter(None, parts))})", "; ".join(filter(None, remarks))


def _stand_in(profile: Profile, dtype: str) -> str:
    """The default for a single value, which should not pass for a stored one."""
    if dtype == "int64":
        return "-1" if profile.numbers.ends[0] >= 0 else "[]"
    return {"float32": 'float("nan")', "str": '""', "bytes": 'b""'}[dtype]


def _declare_image(content: Content, is_complete: bool) -> tuple[str, str]:
    if content.is_animated:
        return 'wt.Feature("bytes")', "wt.Image gives only one frame or page"
    if any(name.endswith(RESCALED) for name in content.types):
        return 'wt.Feature("bytes")', 'or wt.Image(mode="RGB"), which rescales their values'
    parts, remarks = [], []
    sides = tuple(span.only for span in content.shapes[2])
    mode = next((mode for mode, kept in _KEPT_BY_MODE.items() if content.types <= kept), "stored")
    is_mixed = mode == "stored" and len(content.types) > 1
    if is_mixed and content.types & {"P", "P with alpha"}:
        # Palette indices among other pictures' colours would mean nothing.
        return 'wt.Feature("bytes")', 'or wt.Image(mode="RGB"), which converts them all'
    if is_mixed:
        remarks.append('to batch it, convert them all: wt.Image(224, crop="center", mode="RGB")')
    elif not all(side and side <= _LARGEST_SIDE for side in sides):
        remarks.append('to batch it, give a size: wt.Image(224, crop="center")')
    elif is_complete:
        parts.append(str(sides))
    else:
        # A size would resize those that weren't read, and nobody would notice.
        remarks.append(f"quicker with size={sides}, which resizes any other")
    if mode != "RGB":
        parts.append(f'mode="{mode}"')
        remarks.append("check the mode")
    if not is_complete and mode in ("L", "RGBA"):
        remarks.append(f"any that is not 8-bit {mode} is converted")
    return f"wt.Image({', '.join(parts)})", "; ".join(remarks)
