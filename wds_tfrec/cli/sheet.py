"""Chooses pictures and labels for a contact sheet, and draws it."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw

from ..errors import DataError, ParseError, printable
from ..format import Records
from ..format.example import decode_example
from ..images import open_image, read_layout, read_stored
from ..images.pixels import RESCALED, Layout
from ..index import Catalog
from ..plan.steps import ceil_div
from .content import PICTURES
from .sampling import Sample
from .survey import Profile, Survey, raw_array

# Words in the names of likely labels, the best first.
_LABEL_WORDS = ["label|class|target|category", "caption|text|kind|species", "name|(^|[/_])id$"]
_MOST_LABELS, _LONGEST_LABEL = 2, 200
_GAP, _LINE = 8, 13


class Tile(NamedTuple):
    key: str  # as a sample's __key__
    labels: dict[str, str]
    picture: PIL.Image.Image | None
    error: DataError | None


def pick_tiles(
    catalog: Catalog, image: str | None, labels: list[str] | None, count: int, size: int
) -> tuple[str, list[str], list[Tile], list[DataError]]:
    """The image feature, the label features, tiles from all over a sample, and damage."""
    survey, pieces = Survey(), []

    def take(records: Records) -> int:
        pieces.append(records)
        return survey.add(records)

    sample = Sample(catalog, take, at_least=count)
    if not survey.profiles:
        raise ValueError("The shards hold no Example with features. See `wds-tfrec inspect`.")
    names = sorted({profile.name for profile in survey.in_order()})
    for name in [*(labels or []), *([] if image is None else [image])]:
        if name not in names:
            raise ValueError(f"No record read has the feature {name!r}. There are: {names[:50]}")
    profile, raw_shape = _choose_image(survey, image)
    labels = labels or _choose_labels(survey)
    found = []
    for records in pieces:
        for row, place in enumerate(records.places().tolist()):
            if _values(records[row], profile.name):
                found.append((place, records, row))
    found.sort(key=lambda item: item[0])
    tiles = []
    for position in np.linspace(0, len(found) - 1, min(count, len(found))).round().astype(int):
        (shard, number, offset, _), records, row = found[position]
        payload, picture, error = records[row], None, None
        try:
            picture = _thumbnail(_values(payload, profile.name)[0], raw_shape, size)
        except ParseError as failure:
            reason = f"feature {profile.name!r}: {failure}"
            error = DataError(reason, catalog.names[shard], number, offset)
        texts = {name: _as_text(_values(payload, name)) for name in labels}
        tiles.append(Tile(f"{shard}:{number}", texts, picture, error))
    return profile.name, labels, tiles, sample.damage


def draw_sheet(tiles: list[Tile], size: int) -> PIL.Image.Image:
    columns = min(len(tiles), math.ceil(math.sqrt(1.5 * len(tiles))))
    width, height = size + _GAP, size + _GAP + 2 + _LINE * (len(tiles[0].labels) + 1)
    rows = ceil_div(len(tiles), columns)
    sheet = PIL.Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    draw = PIL.ImageDraw.Draw(sheet)
    for place, tile in enumerate(tiles):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        draw.rectangle((left, top, left + size - 1, top + size - 1), "#eeeeee")
        if picture := tile.picture:
            sheet.paste(
                picture, (left + (size - picture.width) // 2, top + (size - picture.height) // 2)
            )
        else:
            draw.text((left + 4, top + 4), _fit(draw, "can't be decoded", size - 4), "red")
        lines = [(text, "black") for text in tile.labels.values()] + [
            (f"record {tile.key}", "#777777")
        ]
        for line, (text, colour) in enumerate(lines):
            draw.text((left, top + size + 2 + line * _LINE), _fit(draw, text, size), colour)
    return sheet


def _choose_image(survey: Survey, name: str | None) -> tuple[Profile, tuple[int, ...] | None]:
    """The feature, and the shape of its pixels if they are stored raw."""
    choices: list[tuple[Profile, tuple[int, ...] | None]] = []
    shapes = survey.stated_shapes()
    for profile in survey.in_order():
        if name not in (None, profile.name) or profile.kinds != {"bytes"}:
            continue
        raw = raw_array(profile, shapes) if profile.content.kind == "binary" else None
        if raw and raw.dtype == "uint8" and _is_picture_shape(raw.shape):
            choices.append((profile, raw.shape))
        elif name is not None or profile.content.kinds.keys() & PICTURES:
            choices.append((profile, None))
    if not choices:
        subject = "No feature seems to hold" if name is None else f"{name!r} does not hold"
        raise ValueError(f"{subject} pictures. `wds-tfrec inspect` shows what each one holds.")
    # A mask is smaller than its photograph, and far less often a JPEG.
    return max(choices, key=lambda c: ("JPEG" in c[0].content.kinds, c[0].content.sizes.ends[1]))


def _is_picture_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))


def _choose_labels(survey: Survey) -> list[str]:
    ranked = []
    for profile in survey.in_order():
        is_text = "bytes" in profile.kinds
        if profile.kinds and (not is_text or profile.content.kind == "text"):
            for rank, words in enumerate(_LABEL_WORDS):
                if re.search(words, profile.name.lower()):
                    ranked.append((rank, not is_text, len(profile.name), profile.name))
    return list(dict.fromkeys(name for *_, name in sorted(ranked)))[:_MOST_LABELS]


def _values(payload: bytes, name: str) -> list[Any]:
    """All values of a feature, or of all steps of a feature list, in one list."""
    try:
        features, lists = decode_example(
            payload, {(name.encode(), is_list) for is_list in (False, True)}
        )
    except ParseError:
        return []
    steps = [features.get(name, []), *lists.get(name, [])]
    return [value for step in steps for value in ([step] if isinstance(step, bytes) else step)]


def _as_text(values: list[Any]) -> str:
    words = [
        value[:_LONGEST_LABEL].decode(errors="backslashreplace")
        if isinstance(value, bytes)
        else str(value)
        for value in values[:_LONGEST_LABEL]
    ]
    return ", ".join(words)[:_LONGEST_LABEL]


def _thumbnail(data: Any, raw_shape: tuple[int, ...] | None, size: int) -> PIL.Image.Image:
    if not isinstance(data, bytes):
        raise ParseError("holds numbers")
    if raw_shape:
        pixels = np.frombuffer(data, np.uint8).reshape(raw_shape)
        if pixels.ndim == 3:
            pixels = pixels if raw_shape[2] in (1, 3, 4) else pixels.transpose(1, 2, 0)
            pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
        picture = PIL.Image.fromarray(pixels).convert("RGB")
    elif _has_no_colours(read_layout(data)):
        picture = _stretched(read_stored(data))
    else:
        picture = open_image(data, "RGB")
    scale = size / max(picture.size)
    sides = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    filters = PIL.Image.Resampling  # Small pictures keep their pixels, as they are stored.
    return picture.resize(sides, filters.NEAREST if scale >= 2 else filters.LANCZOS)


def _has_no_colours(layout: Layout) -> bool:
    is_stack = layout.format == "TIFF" and layout.is_animated
    is_data = layout.is_deep or layout.has_further_bands or is_stack
    return is_data and not layout.type_name.endswith(RESCALED)


def _stretched(values: np.ndarray) -> PIL.Image.Image:
    """From black at the least value to white at the greatest, since depths have no scale."""
    levels = values[..., : 3 if values.shape[2] > 2 else 1].real.astype(float)
    is_finite = np.isfinite(levels)
    least = levels.min(where=is_finite, initial=np.inf) if is_finite.any() else 0
    levels = np.where(is_finite, levels - least, 0)
    pixels = np.rint(levels / (levels.max() or 1) * 255).astype(np.uint8)
    return PIL.Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy())


def _fit(draw: PIL.ImageDraw.ImageDraw, text: str, width: int) -> str:
    # Pillow's own font has little beyond ASCII.
    text = printable(text).encode("ascii", "backslashreplace").decode()[: width // 2]
    if draw.textlength(text) <= width:
        return text
    while draw.textlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
