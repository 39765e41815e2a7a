"""A named data set: its rows, recognised by their content, with a prompt template and an environment."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from omni.datamodules.files import MediaFolder, data_files, locate
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.layouts.base import Layout
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.layouts.mmpr import Mmpr
from omni.datamodules.layouts.rows import OwnRows
from omni.datamodules.layouts.scenes import BUILTIN
from omni.datamodules.markers import interleave
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.tables import Table
from omni.modules.errors import OmniError, require
from omni.modules.types import Environment, Prompt

log = logging.getLogger(__name__)

QUESTION = "{question}"


@dataclass(frozen=True)
class Source:
    name: str
    layout: Layout
    rows: Sequence[int]  # the rows of the layout that are in use
    template: str
    environment: Environment

    def __len__(self) -> int:
        return len(self.rows)

    def prompt(self, index: int) -> Prompt:
        row = self.rows[index]
        try:
            example = self.layout.example(row)
            *history, (role, question) = example.turns
            # Plain replacement: `str.format` would trip over \boxed{} and every other brace.
            messages = interleave([*history, (role, self.template.replace(QUESTION, question))], example.images)
        except OmniError as error:
            raise OmniError(f"{self.layout.where(row)}: {error}") from error
        return Prompt(self.layout.where(row), self.name, messages, example.answer, self.environment)

    def split_off(self, count: int) -> tuple["Source", "Source"]:
        """`count` random rows, and the rest. The choice is the same in every run, whatever its seed."""
        chosen = set(random.Random(0).sample(self.rows, min(count, len(self))))
        return replace(self, rows=sorted(chosen)), replace(self, rows=[row for row in self.rows if row not in chosen])


def open_source(name: str, settings: DatasetSettings, default_split: str, media_roots: Sequence[str]) -> Source:
    template = settings.prompt_template
    require(
        template is None or QUESTION in template,
        f"The prompt template {template!r} lacks {QUESTION}, which stands for each row's question. Add it.",
    )
    environment = None if settings.rewards is None else WeightedRewards(settings.rewards)  # fails before a download
    layout = _open_layout(settings, default_split, media_roots)
    source = Source(
        name,
        layout,
        range(len(layout)),
        template or layout.prompt_template,
        environment or WeightedRewards(layout.rewards),
    )
    return _checked(source) if layout.check_at_start else source


def _open_layout(settings: DatasetSettings, default_split: str, media_roots: Sequence[str]) -> Layout:
    if settings.path.startswith("builtin:"):
        require(settings.path in BUILTIN, f"There is no data set {settings.path}. Choose from: {', '.join(BUILTIN)}.")
        return BUILTIN[settings.path](settings.split or default_split)
    table = Table(data_files(locate(settings.path), settings.split, default_split))
    folder = MediaFolder(table.files[0].parent, media_roots)
    columns = set(table.columns)
    if "answer" in columns and columns & {"question", "messages"}:
        return OwnRows(table, folder)
    for layout in (Clevr, Mmpr):
        if layout.columns <= columns:
            return layout(table, folder)
    raise OmniError(
        f"{table.files[0]} has the columns {', '.join(table.columns)}. Rows need `question` (or `messages`) and "
        "`answer`, unless they are in the layout of CLEVR-CoGenT or MMPR-Tiny. Rename the columns."
    )


def _checked(source: Source) -> Source:
    """Find a bad row now, not at step 400. Images are looked for, but not decoded."""
    faults: dict[int, str] = {}
    for row in source.rows:
        try:
            source.prompt(row)
        except OmniError as error:
            faults[row] = str(error)
    if not faults:
        return source
    listing = "\n".join(f"  {fault}" for fault in list(faults.values())[:5])
    summary = f"{len(faults)} of the {len(source)} rows of `{source.name}` cannot be used:\n{listing}"
    require(source.layout.skips_bad_rows and len(faults) <= len(source) // 20, summary)
    log.warning("%s\nThey are left out.", summary)
    return replace(source, rows=[row for row in source.rows if row not in faults])
