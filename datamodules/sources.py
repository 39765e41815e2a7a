"""A named data set: its rows, recognised by their content, with a prompt template and an environment."""

import json
import logging
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omni.datamodules.columns.additions import with_system
from omni.datamodules.columns.calls import Turn, call_order, calls_of, question_index, uses_tools, with_calls
from omni.datamodules.columns.names import HEADERS, check_mapping
from omni.datamodules.generated.cards import Cards, CardZooms
from omni.datamodules.generated.clips import Beeps, Blinks
from omni.datamodules.generated.scenes import Colors, Counting
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.episodes.rewards import ENVIRONMENT
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, Layout, TableLayout
from omni.datamodules.layouts.recognition import layout_of
from omni.datamodules.layouts.rows import OwnRows
from omni.datamodules.layouts.setups import Blank, SetupRows
from omni.datamodules.media.containers import MissingDecoder
from omni.datamodules.media.markers import check_markers, interleave
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.splits.bad_rows import MAX_BAD_FRACTION, BadRows
from omni.datamodules.splits.census import NO_KEY, Census, files_fingerprint, key_of
from omni.datamodules.splits.kept_census import kept_census
from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.objects.opening import open_rows
from omni.datamodules.tables.processing import ColumnMapping, ProcessedTable, load_processor
from omni.datamodules.tables.repositories import Commits
from omni.datamodules.tables.values import plain
from omni.datamodules.tools.toolbox import Toolbox
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt

log = logging.getLogger(__name__)

_GENERATED = {layout.name: layout for layout in (Counting, Colors, Blinks, Beeps, Cards, CardZooms, Blank)}
_NEED_ANSWERS = {name for name, reward in BUILT_IN.items() if reward.right_responses}
_ROWS_FOR_COLUMNS = 20  # each has all columns, but some may be bad or have no answer
QUESTION = "{question}"
MAX_PROMPT_CHARACTERS = 8_000_000  # about two million tokens; more would only keep the tokenizer busy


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
    environments: dict[str, WeightedRewards] = field(default_factory=dict)  # one for each choice of rewards
    path: str = ""  # or what kind of object the rows are
    system_prompt: str | None = None
    reward_reads_row: bool = False  # one of the user's does, and may know what to do with any column
    census: Census = field(default_factory=Census)  # empty unless the source is `surveyed`
    toolbox: Toolbox | None = None
    runs_tools: bool = True  # supervised training only shows them, so its rows may list any
    setup_columns: Sequence[str] = ()  # those that the keys of its `census` depend on, besides the question

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_generated(self) -> bool:
        return not isinstance(self.layout, TableLayout)

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the data."""
        return self.census.fingerprint if self.layout.check_at_start else files_fingerprint(self.layout)

    def draw(self, index: int) -> Prompt:
        """The prompt of a row. One that cannot be read gives a prompt with a `fault`, for the encoder to skip.

        So drawing never fails, and every rank stays at the same position.
        """
        where = self.layout.where(self.rows[index])
        try:
            return self._prompt(self.rows[index], where)
        except MissingDecoder:
            raise
        except OmniError as error:
            environment = self._environment(self.rewards or self.layout.rewards)
            return Prompt(where, self.name, messages=(), answer="", environment=environment, fault=str(error))

    def rewards_of(self, prompt: Prompt) -> Sequence[RewardSettings]:
        """The settings from which the prompt's environment was made."""
        return next(found.parts for found in self.environments.values() if found is prompt.environment)

    def rewards_in_use(self) -> list[Sequence[RewardSettings]]:
        """Each choice of rewards that its rows have had so far."""
        return [found.parts for found in self.environments.values()] or [self.layout.rewards]

    def surveyed(self) -> "Source":
        """The source after one pass over its rows, without those that its data set leaves out."""
        if self.census.keys or not isinstance(self.layout, TableLayout):
            return self
        settings: tuple[Any, ...] = (self.template, self.system_prompt, [part.name for part in self.rewards or ()])
        settings += (self.toolbox and self.toolbox.identity(), self.runs_tools)
        census = kept_census(self.name, self.layout, self._check if self.layout.check_at_start else None, settings)
        for parts in census.rewards:
            self._environment(parts)
        rows = [row for row in self.rows if row not in census.left_out] if census.left_out else self.rows
        require(rows, f"All rows of `{self.name}` are left out, since {next(iter(census.left_out.values()), '')}.")
        return replace(self, census=census, rows=rows).told_apart(self.columns_for_reset())

    def columns_for_reset(self) -> list[str]:
        """The columns that the model is not shown, and that its environment's `reset` takes."""
        layout = self.layout
        environment = self.toolbox.own_environment if self.toolbox else None
        if environment is None or not isinstance(layout, TableLayout):
            return []
        others = {*layout.found.unused, *layout.table.declared_unused, *layout.found.roles.get("answer", ())}
        return environment.taken(sorted(others))

    def told_apart(self, columns: Sequence[str]) -> "Source":
        """The surveyed source, in which rows that ask the same are different tasks if they differ in these columns."""
        layout = self.layout
        if not self.census.keys or not isinstance(layout, TableLayout) or list(columns) == list(self.setup_columns):
            return self
        keys = self.census.keys
        for names in filter(None, (self.setup_columns, columns)):  # mixing the former ones in again takes them out
            pairs = zip(keys, _setup_keys(layout, names), strict=True)
            keys = array("Q", (key if key == NO_KEY else key ^ setup for key, setup in pairs))
        return replace(self, census=replace(self.census, keys=keys), setup_columns=columns)

    def check_columns(self) -> None:
        """Refuses a reward or an environment that takes a column which the data set lacks."""
        rewards = [self._environment(self.rewards)] if self.rewards else []
        readers = [*(each for each in rewards if each.forms), *(self.toolbox.providers if self.toolbox else ())]
        if not readers:
            return
        prompts = map(self.draw, range(min(len(self), _ROWS_FOR_COLUMNS)))
        if columns := [name for prompt in prompts if prompt.fault is None for name in Task.of(prompt).columns]:
            for reader in readers:
                reader.check_columns(dict.fromkeys(columns), self.name)

    def _prompt(self, row: int, where: str) -> Prompt:
        example = self.layout.example(row)
        parts, answer = self._grading(example)
        turns = self._turns(example)
        return Prompt(
            where,
            self.name,
            with_calls(interleave(turns, example.media, self.layout.marked), turns),
            answer,
            self._environment(parts),
            row=example.row,
            response=example.response,
            response_calls=example.response_calls,
            template_kwargs=self._with_tools(example.template_kwargs),
            other_columns=self.layout.other_columns(row, example),
            toolbox=self.toolbox,
        )

    def _with_tools(self, template_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A row's arguments for the chat template, with the schemas of the tools that the model may call."""
        if self.toolbox is None:
            return template_kwargs
        schemas = self.toolbox.schemas(template_kwargs.get("tools") or (), self.runs_tools)
        return {**template_kwargs, "tools": schemas} if schemas else template_kwargs

    def _check(self, example: Example) -> Sequence[RewardSettings]:
        """Raises what `_prompt` would, without making the prompt. Returns the rewards if the layout chose them."""
        parts, _ = self._grading(example)
        check_markers(self._turns(example), example.media, self.layout.marked)
        if example.template_kwargs.get("tools"):
            self._with_tools(example.template_kwargs)
        return () if self.rewards else parts

    def _grading(self, example: Example) -> tuple[Sequence[RewardSettings], str]:
        """The row's rewards, and the answer that they get. Raises if the row cannot be asked or graded."""
        _check_texts(example)
        if self.runs_tools:
            self.layout.check_providers(example, [each.name for each in self.toolbox.providers] if self.toolbox else ())
        parts = self.rewards or self.layout.rewards_for(example)
        # A reward model, or a grader of the user's, may do without an answer, and gets it as it is written.
        needs_answer = not _NEED_ANSWERS.isdisjoint([part.name for part in parts])
        answer = (example.reference if needs_answer or not example.answer else None) or example.answer
        if needs_answer and not answer:
            raise OmniError(f"`answer` is empty or missing. {self.layout.answer_advice()}")
        return parts, answer

    def _turns(self, example: Example) -> list[Turn]:
        turns = list(example.turns)
        # Plain replacement: `str.format` would trip over \boxed{} and every other brace.
        turns[question_index(turns)] = ("user", self.template.replace(QUESTION, example.question))
        return with_system(turns, self.system_prompt) if self.system_prompt else turns

    def _environment(self, parts: Sequence[RewardSettings]) -> WeightedRewards:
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
    shared_columns: ColumnMapping | None = None,
    columns_option: str = "data.columns",
    place: str | None = None,
    toolbox: Toolbox | None = None,
    runs_tools: bool = True,
) -> Source:
    """Opens a data set, downloading it if need be.

    With `max_bad_fraction` None, the rows are not checked yet and any number may be bad. A data set on the hub is read
    at its entry in `commits`; without one it is read at its latest commit, which is then entered. `shared_columns` are
    mapped where the data set has them, and `columns_option` is the option that messages name for its mapping.
    `place` is what they call rows that are a Python object. `toolbox` holds the tools that its settings name.
    """
    template = settings.prompt_template
    require(
        template is None or QUESTION in template,
        f"The prompt template {template!r} lacks {QUESTION}, which stands for each row's question. Add it.",
    )
    settings = replace(settings, rewards=_with_own_reward(name, settings.rewards, toolbox))
    environments: dict[str, WeightedRewards] = {}
    if settings.rewards is not None:  # a mistake in them shows before a download
        environments[repr(settings.rewards)] = WeightedRewards(settings.rewards)
    reward_reads_row = any(environment.reads_row for environment in environments.values())
    origin = settings.path
    if is_generated(settings):
        layout = _generated_layout(settings, default_split)
        if isinstance(layout, Blank):
            _check_blank(settings.rewards, toolbox)
    else:
        check_mapping([*(shared_columns or {}), *settings.columns])
        processor = load_processor(settings.processor) if settings.processor else None
        rows: Sequence[Path] | ObjectRows
        if isinstance(settings.path, str):
            rows = data_files(settings.path, settings.subset, settings.split, default_split, commits)
        else:
            rows = open_rows(settings.path, place or name, settings.subset, settings.split, default_split)
            origin = rows.title
        table = ProcessedTable(rows, processor, settings.columns, HEADERS, shared_columns or {}, columns_option)
        folders = [file.parent for file in table.files]
        reader = MediaReader(next(iter(folders), None), media_roots, allow_urls, len(set(folders)) <= 1)
        reward_reads_row |= any(environment.names_one_of(table.columns) for environment in environments.values())
        reward_reads_row |= toolbox is not None and toolbox.reads(table.columns)
        kind = layout_of(table)
        is_setup = kind is OwnRows and toolbox is not None and toolbox.own_environment is not None
        layout = (SetupRows if is_setup else kind)(table, reader, reward_reads_row)
        if toolbox is not None and toolbox.schemas():
            layout.allow_tool_names()
    source = Source(
        name,
        layout,
        rows=range(len(layout)),
        template=template or layout.prompt_template,
        bad_rows=BadRows(name, len(layout), 1 if max_bad_fraction is None else max_bad_fraction),
        rewards=settings.rewards,
        weight=settings.weight,
        environments=environments,
        path=origin,
        system_prompt=settings.system_prompt,
        reward_reads_row=reward_reads_row,
        toolbox=toolbox,
        runs_tools=runs_tools,
    )
    source.check_columns()
    for environment in environments.values():
        columns = layout.table.columns if isinstance(layout, TableLayout) else ()
        environment.check_episodes(
            name,
            columns,
            has_tools=toolbox is not None,
            names_environment=settings.environment is not None,
            has_instances=toolbox is not None and toolbox.own_environment is not None,
        )
    if not layout.check_at_start or max_bad_fraction is None:
        return source
    source = source.surveyed()  # which finds bad rows now, and not at step 400
    if source.census.faults:
        source.bad_rows.add_from_all(source.census.faults)
        log.warning("%s\nThey will be skipped.", source.bad_rows.summary(len(layout)))
    return source


def is_generated(settings: DatasetSettings) -> bool:
    return isinstance(settings.path, str) and settings.path.startswith("builtin:")


def _with_own_reward(
    name: str, rewards: list[RewardSettings] | None, toolbox: Toolbox | None
) -> list[RewardSettings] | None:
    """A data set's rewards, among which are those that its environment gives."""
    is_given = toolbox is not None and toolbox.gives_rewards
    is_named = any(part.name == ENVIRONMENT for part in rewards or ())
    require(
        is_given or not is_named,
        f"data.rewards has `{ENVIRONMENT}`, but `{name}` has no environment that gives a reward. Set data.environment "
        "to a game or to a class with `get_reward`, or remove that reward.",
    )
    return [*(rewards or ()), RewardSettings(ENVIRONMENT)] if is_given and not is_named else rewards


def _check_blank(rewards: Sequence[RewardSettings] | None, toolbox: Toolbox | None) -> None:
    require(
        toolbox and toolbox.environment,
        f"{Blank.name} has empty prompts, for an environment to fill. Set data.environment, or give other data.",
    )
    require(
        rewards and _NEED_ANSWERS.isdisjoint(part.name for part in rewards),
        f"{Blank.name} has no answers to compare a response with. Add `get_reward` to the environment, or set "
        "data.rewards to rewards that need no answer.",
    )


def _setup_keys(layout: TableLayout, columns: Sequence[str]) -> list[int]:
    """For each row, a hash of these columns."""

    def key(index: int) -> int:
        with suppress(OmniError):  # such a row has no key anyway
            row = layout.table.row(index)
            return key_of(layout.table.as_text([plain(row.get(name)) for name in columns]).encode(errors="replace"))
        return 0

    return layout.table.remembered(("setup keys", list(columns)), lambda: list(map(key, range(len(layout)))))


def _generated_layout(settings: DatasetSettings, default_split: str) -> Layout:
    require(settings.path in _GENERATED, f"There is no data set {settings.path}. Choose from: {', '.join(_GENERATED)}.")
    require(
        not (settings.subset or settings.processor or settings.columns),
        f"{settings.path} is generated, so it takes no `subset`, `processor` or `columns`. Remove them.",
    )
    return _GENERATED[settings.path](settings.split or default_split)


def _check_texts(example: Example) -> None:
    """Refuses a row whose texts no model could be given."""
    prompt = "".join([text for _, text in example.turns])
    if example.response_calls or uses_tools(example.turns):
        call_order(example.turns)
        calls = [*(call for turn in example.turns for call in calls_of(turn)), *example.response_calls]
        prompt += json.dumps([(call.name, dict(call.arguments)) for call in calls], ensure_ascii=False, default=str)
    require(
        example.turns and example.turns[question_index(example.turns)][0] == "user",
        "its prompt must end with a user turn or a tool's result, which at most one assistant turn may follow.",
    )
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise OmniError(f"its text has over {MAX_PROMPT_CHARACTERS:,} characters. Shorten it or remove the row.")
    try:  # a text that was cut in the middle of an emoji holds half a character, which no tokenizer or file takes
        f"{prompt}{example.answer}{example.response or ''}".encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise OmniError(f"its text holds {half}, which is half of a character. Remove or complete it.") from error
