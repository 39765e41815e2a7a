"""A named data set: its rows, recognised by their content, with a prompt template and an environment."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from omni.datamodules.bad_rows import MAX_BAD_FRACTION, BadRows
from omni.datamodules.generated.clips import Beeps, Blinks
from omni.datamodules.generated.scenes import Colors, Counting
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, Layout, TableLayout
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.layouts.geometry3k import Geometry3k
from omni.datamodules.layouts.gym import Gym
from omni.datamodules.layouts.helpsteer3 import HelpSteer3
from omni.datamodules.layouts.mmpr import Mmpr
from omni.datamodules.layouts.rows import OwnRows, Tulu3
from omni.datamodules.layouts.verl import Verl
from omni.datamodules.media.containers import MissingDecoder
from omni.datamodules.media.markers import interleave
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.processing import ProcessedTable, check_mapping, load_processor
from omni.datamodules.tables.repositories import Commits
from omni.datamodules.tables.table import Table
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Environment, Prompt

log = logging.getLogger(__name__)

_GENERATED = {layout.name: layout for layout in (Counting, Colors, Blinks, Beeps)}
QUESTION = "{question}"
MAX_PROMPT_CHARACTERS = 8_000_000  # about two million tokens; more would only keep the tokenizer busy
# The first that fits is taken. A published layout may carry a `question` column beside its own.
_LAYOUTS: tuple[type[TableLayout], ...] = (Gym, Mmpr, Verl, Tulu3, OwnRows, Clevr, Geometry3k, HelpSteer3)


@dataclass(frozen=True)
class Source:
    """A data set, or a part of one, from which prompts are drawn by index. `open_source` makes it."""

    name: str
    layout: Layout
    rows: Sequence[int]  # the rows of the layout that are in use
    template: str
    bad_rows: BadRows  # of the whole layout, so held-out rows count with the rest
    rewards: Sequence[RewardSettings] | None = None  # None: what the layout asks for, row by row
    weight: float | None = None
    environments: dict[str, Environment] = field(default_factory=dict)  # one for each choice of rewards

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, index: int) -> Prompt:
        """The prompt of a row. One that cannot be read gives a prompt with a `fault`, for the encoder to skip.

        So drawing never fails, and every rank stays at the same position.
        """
        where = self.layout.where(self.rows[index])
        try:
            return self._read(self.rows[index], where)
        except MissingDecoder:
            raise
        except OmniError as error:
            environment = self._environment(self.rewards or self.layout.rewards)
            return Prompt(where, self.name, messages=(), answer="", environment=environment, fault=str(error))

    def rewards_of(self, prompt: Prompt) -> Sequence[RewardSettings]:
        """The settings from which the prompt's environment was made."""
        return self.rewards or self.layout.rewards_for(Example((), (), prompt.answer, row=prompt.row))

    def split_off(self, count: int) -> tuple["Source", "Source"]:
        """`count` random rows, and the rest. The choice is the same in every run, whatever its seed."""
        chosen = set(random.Random(0).sample(self.rows, min(count, len(self))))
        return replace(self, rows=sorted(chosen)), replace(self, rows=[row for row in self.rows if row not in chosen])

    def _read(self, row: int, where: str) -> Prompt:
        example = self.layout.example(row)
        require(
            example.turns and example.turns[-1][0] == "user",
            "its prompt must end with a user turn, which at most one assistant turn may follow.",
        )
        require(
            sum(len(text) for _, text in example.turns) <= MAX_PROMPT_CHARACTERS,
            f"its text has over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it or remove the row.",
        )
        parts = self.rewards or self.layout.rewards_for(example)
        needs_answer = any(part.name in BUILT_IN and BUILT_IN[part.name].right_responses for part in parts)
        require(
            example.answer or not needs_answer,  # a reward model, or a grader of the user's, may do without
            "`answer` is empty or missing. Fill it in, name its column under `columns`, or remove the row.",
        )
        *history, (role, question) = example.turns
        # Plain replacement: `str.format` would trip over \boxed{} and every other brace.
        turns = [*history, (role, self.template.replace(QUESTION, question))]
        return Prompt(
            where,
            self.name,
            interleave(turns, example.media, self.layout.marked),
            example.answer,
            self._environment(parts),
            row=example.row,
            response=example.response,
            template_kwargs=example.template_kwargs,
        )

    def _environment(self, parts: Sequence[RewardSettings]) -> Environment:
        if (key := repr(parts)) not in self.environments:
            self.environments[key] = WeightedRewards(parts)
        return self.environments[key]


def open_source(
    name: str,
    settings: DatasetSettings,
    default_split: str,
    media_roots: Sequence[str] = (),
    allow_urls: bool = False,
    max_bad_fraction: float | None = MAX_BAD_FRACTION,
    commits: Commits | None = None,
) -> Source:
    """Opens a data set, downloading it if need be.

    With `max_bad_fraction` None, no row is read yet and any number may be bad. A data set on the hub is read at its
    entry in `commits`; without one it is read at its latest commit, which is then entered.
    """
    template = settings.prompt_template
    require(
        template is None or QUESTION in template,
        f"The prompt template {template!r} lacks {QUESTION}, which stands for each row's question. Add it.",
    )
    environments: dict[str, Environment] = {}
    if settings.rewards is not None:  # a mistake in them shows before a download
        environments[repr(settings.rewards)] = WeightedRewards(settings.rewards)
    if settings.path.startswith("builtin:"):
        layout = _generated_layout(settings, default_split)
    else:
        layout = _stored_layout(settings, default_split, media_roots, allow_urls, commits)
    template = template or layout.prompt_template
    bad_rows = BadRows(name, len(layout), 1 if max_bad_fraction is None else max_bad_fraction)
    rows = range(len(layout))
    source = Source(name, layout, rows, template, bad_rows, settings.rewards, settings.weight, environments)
    if layout.check_at_start and max_bad_fraction is not None:
        _read_every_row(source)
    return source


def _generated_layout(settings: DatasetSettings, default_split: str) -> Layout:
    require(settings.path in _GENERATED, f"There is no data set {settings.path}. Choose from: {', '.join(_GENERATED)}.")
    require(
        not (settings.subset or settings.processor or settings.columns),
        f"{settings.path} is generated, so it takes no `subset`, `processor` or `columns`. Remove them.",
    )
    return _GENERATED[settings.path](settings.split or default_split)


def _stored_layout(
    settings: DatasetSettings, default_split: str, media_roots: Sequence[str], allow_urls: bool, commits: Commits | None
) -> Layout:
    check_mapping(settings.columns)
    processor = load_processor(settings.processor) if settings.processor else None
    files = data_files(settings.path, settings.subset, settings.split, default_split, commits)
    is_plain = not (processor or settings.columns)
    table = Table(files) if is_plain else ProcessedTable(files, processor, settings.columns)
    maps_prompt = {"question", "messages"} & set(settings.columns)
    for layout in (OwnRows,) if maps_prompt else _LAYOUTS:
        if layout.fits(table):
            in_one_folder = len({file.parent for file in files}) == 1
            return layout(table, MediaReader(files[0].parent, media_roots, allow_urls, in_one_folder))
    raise OmniError(
        f"{files[0]} has the columns {', '.join(table.columns)}, which fit no known layout. Rows need `question` "
        "(or `messages`) and `answer`. Rename the columns, or map them: "
        f"{{NAME: {{path: {settings.path}, columns: {{question: ..., answer: ...}}}}}}."
    )


def _read_every_row(source: Source) -> None:
    """Find bad rows now, not at step 400. Media files are looked for, but not decoded."""
    prompts = map(source.draw, range(len(source)))
    if faults := {prompt.id: prompt.fault for prompt in prompts if prompt.fault is not None}:
        source.bad_rows.add_from_all(faults)
        log.warning("%s\nThey will be skipped.", source.bad_rows.summary(len(source)))
