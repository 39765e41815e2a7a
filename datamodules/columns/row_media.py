"""One row's images, videos and sounds, from its columns or from its messages."""

from collections.abc import Iterator, Sequence

from omni.datamodules.columns.advice import unused_flag
from omni.datamodules.columns.chat import Inline
from omni.datamodules.columns.media import NAMED
from omni.datamodules.columns.roles import Columns
from omni.datamodules.media.containers import MissingDecoder
from omni.datamodules.media.kinds import is_at_hand, kind_of
from omni.datamodules.media.markers import KINDS
from omni.datamodules.media.reader import USE_SOUND, MediaReader, source_in
from omni.datamodules.tables.processing import ProcessedTable
from omni.datamodules.tables.values import Row, flag_of, items_of, nested
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import MediaPart


class RowMedia:
    """Opens the media of one table's rows."""

    def __init__(self, table: ProcessedTable, columns: Columns, reader: MediaReader) -> None:
        self._table = table
        self._columns = columns.media
        self._reader = reader

    def __call__(self, row: Row, inline: Sequence[Inline] = ()) -> list[MediaPart]:
        """A message's part either holds its source, or only marks the place of the next item in the columns."""
        use_sound = flag_of(row.get(USE_SOUND), USE_SOUND)
        items = list(self._items(row))
        if not inline and len(items) < 2:  # as in most rows, and then there is nothing to match or to order
            return [self._open(kind, column, item, use_sound) for kind, column, item in items]
        media = []
        for kind in KINDS:
            listed = [(column, item) for its_kind, column, item in items if its_kind == kind]
            parts = [part for its_kind, part in inline if its_kind == kind]
            held = [self._reader.open(kind, part, use_sound) for part in parts if source_in(kind, part) is not None]
            for column, item in listed if held else ():
                require(
                    column not in NAMED and self._repeats(kind, item, held),
                    f"it has {kind}s both in its messages and in `{column}`. Use one of them.",
                )
            if len(held) < len(parts) and (held or not listed):
                raise OmniError(_without_source(kind, parts))
            media += held or [self._open(kind, column, item, use_sound) for column, item in listed]
        return media

    def _items(self, row: Row) -> Iterator[tuple[str, str, object]]:
        """Each with its kind and its column. A column such as `path` may hold an image here and a video there."""
        for column, usual in self._columns.items():
            for item in items_of(nested(row, column), column):
                yield usual if column in NAMED else kind_of(item, self._reader) or usual, column, item

    def _repeats(self, kind: str, item: object, held: Sequence[MediaPart]) -> bool:
        """Whether an item is only a label for what the messages hold, or a copy of it."""
        if not is_at_hand(kind, item, self._reader):
            return True
        return self._reader.open(kind, item).fingerprint() in [part.fingerprint() for part in held]

    def _open(self, kind: str, column: str, item: object, use_sound: bool) -> MediaPart:
        try:
            return self._reader.open(kind, item, use_sound)
        except OmniError as error:
            if column in NAMED or isinstance(error, MissingDecoder):
                raise
            flag = unused_flag(self._table, column.partition(".")[0])
            raise OmniError(f"{error} If the {kind}s in `{column}` are not for the model, add {flag}.") from error


def _without_source(kind: str, parts: Sequence[Row]) -> str:
    if any(isinstance(part.get(kind), dict) and {"mode", "size"} <= part[kind].keys() for part in parts):
        return (
            "`datasets` has stored a PIL image in its messages as JSON, without its pixels. Keep the image in a "
            'column `image`, and mark its place with {"type": "image"}.'
        )
    return f"one of its {kind} parts has no source. Give a path or a URL as `{kind}_url`."
