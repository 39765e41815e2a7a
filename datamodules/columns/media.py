"""Which columns hold images, videos or sounds, judged by their values."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from omni.datamodules.media.kinds import is_at_hand, kind_of
from omni.datamodules.media.markers import KINDS
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.tables.values import is_blank, items_of
from omni.modules.errors import OmniError

# Columns under Omni's own names hold their kind of media, whatever their values look like.
NAMED = {name: kind for kind in KINDS for name in (f"{kind}s", kind)}


class MediaColumn(NamedTuple):
    """A column whose values are media."""

    kind: str  # of most of them
    is_at_hand: bool  # false for addresses, and for names of files that are not there


def media_columns(values: Mapping[str, Sequence[Any]], reader: MediaReader, mapped: Collection[str]) -> dict[str, str]:
    """The columns whose media may be for the model, in the order of showing, each with its kind.

    Args:
        values: Some filled cells of each column that has no other role.
        reader: Looks for the files that they name.
        mapped: The columns from which the user has taken media.
    """
    cells = _with_nested(values)
    found = {name: column for name in cells if (column := _judge(cells[name], reader))}
    found = {name: column for name, column in found.items() if name.rpartition(".")[0] not in found}
    at_hand = {name: column.kind for name, column in found.items() if column.is_at_hand}

    def only_names_another(name: str) -> bool:
        """As MathVista's `image` does for its `decoded_image`."""
        others = (other for other in at_hand if at_hand[other] == NAMED[name] and NAMED[name] in other)
        others = (other for other in others if _stem(other) != _stem(name))
        return name in found and name not in at_hand and any(others)

    chosen = {name: kind for name, kind in NAMED.items() if name in values and not only_names_another(name)}
    has_media = bool(at_hand) or any(values[name] for name in chosen)
    stems = {_stem(name) for name in (*chosen, *mapped, *at_hand)}
    for name in sorted(found, key=lambda name: _rank(name, list(values))):
        kind = found[name].kind
        if name in NAMED:
            continue
        if _stem(name) in stems and name[-1].isdigit():
            is_shown = True
        elif name in at_hand:
            is_copy = any(_contents(cells[name], kind, reader) == _contents(cells[o], kind, reader) for o in chosen)
            is_shown = not is_copy
        else:  # a label beside the picture itself, or else a picture that has gone missing
            is_shown = not has_media and name in values
        if is_shown:
            chosen[name] = kind
    return chosen


def is_plainly_for_the_model(
    name: str, media: Mapping[str, str], mapped: Collection[str], values: Mapping[str, Sequence[Any]]
) -> bool:
    """False for a column beside one under Omni's own name, unless it is numbered like that. It may be a mask."""
    given = [other for other in media if other in NAMED and values[other]]
    return name in NAMED or not given or _stem(name) in {_stem(other) for other in (*given, *mapped)}


def item_count(cell: Any) -> int:
    return len(_items(cell))


def _contents(cells: Sequence[Any], kind: str, reader: MediaReader) -> list[bytes] | None:
    with suppress(OmniError):
        return [reader.open(kind, item).fingerprint() for cell in cells for item in _items(cell)]
    return None


def _with_nested(values: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """Also the keys of columns that hold objects, as `column.key`."""
    result = {name: list(cells) for name, cells in values.items()}
    for name, cells in values.items():
        for cell in (cell for cell in cells if isinstance(cell, dict) and name not in NAMED):
            for key in (key for key in cell if not is_blank(cell[key])):
                result.setdefault(f"{name}.{key}", []).append(cell[key])
    return result


def _judge(cells: Sequence[Any], reader: MediaReader) -> MediaColumn | None:
    """What a column holds, if at least half of it is media."""
    items = [item for cell in cells for item in _items(cell)[:2]]
    media = [(kind, item) for item in items if (kind := kind_of(item, reader))]
    if not media or 2 * len(media) < len(items):
        return None
    most = Counter(kind for kind, _ in media).most_common(1)[0][0]
    return MediaColumn(most, any(is_at_hand(kind, item, reader) for kind, item in media))


def _items(cell: Any) -> list[Any]:
    with suppress(OmniError):  # a text that merely starts like a list
        return items_of(cell, "")
    return [cell]


def _stem(name: str) -> str:
    """What numbered columns have in common: `image` for `images`, `image2` and `image_10`."""
    return re.sub(r"s?[ _-]?\d*$", "", name)


def _rank(name: str, order: Sequence[str]) -> tuple[int, int]:
    """The table's order, but numbered columns go by their numbers."""
    first_of_stem = next((n for n, other in enumerate(order) if _stem(other) == _stem(name)), len(order))
    number = re.search(r"\d+$", name)
    return first_of_stem, int(number[0]) if number else -1
