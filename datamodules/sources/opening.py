"""From a data set's settings to its `Source`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from omni.datamodules.columns.names import HEADERS, check_mapping
from omni.datamodules.columns.needs import USUAL_NEEDS, Needs
from omni.datamodules.generated.cards import Cards, CardZooms
from omni.datamodules.generated.clips import Beeps, Blinks, LongBlinks
from omni.datamodules.generated.scenes import Colors, Counting
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.episodes.rewards import ENVIRONMENT
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Layout, TableLayout
from omni.datamodules.layouts.recognition import layout_of
from omni.datamodules.layouts.rows import OwnRows
from omni.datamodules.layouts.setups import Blank, SetupRows
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.settings import DatasetSettings
from omni.datamodules.sources.source import NEED_ANSWERS, QUESTION, Source
from omni.datamodules.sources.teachers import check_teacher_columns
from omni.datamodules.splits.bad_rows import MAX_BAD_FRACTION, BadRows
from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.objects.opening import open_rows
from omni.datamodules.tables.processing import ColumnMapping, ProcessedTable, load_processor
from omni.datamodules.tables.repositories import Commits
from omni.datamodules.tables.values import Row
from omni.datamodules.tools.toolbox import Toolbox
from omni.modules.errors import OmniError, require

log = logging.getLogger(__name__)

_GENERATED = {layout.name: layout for layout in (Counting, Colors, Blinks, LongBlinks, Beeps, Cards, CardZooms, Blank)}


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
    needs: Needs = USUAL_NEEDS,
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
    needs = replace(needs, for_judges=tuple(name for each in environments.values() for name in each.criteria_columns))
    origin = settings.path
    if is_generated(settings):
        layout = _generated_layout(settings, default_split)
        if isinstance(layout, Blank):
            _check_blank(settings.rewards, toolbox, needs)
    else:
        check_mapping([*(shared_columns or {}), *settings.columns])
        processor = load_processor(settings.processor) if settings.processor else None
        rows: Sequence[Path] | ObjectRows
        if isinstance(settings.path, str):
            rows = data_files(settings.path, settings.subset, settings.split, default_split, commits)
        else:
            rows = open_rows(settings.path, place or name, settings.subset, settings.split, default_split)
            origin = rows.title
        headers = HEADERS if needs.answers else (*HEADERS, "text")  # as a list of prompts is often called
        table = ProcessedTable(rows, processor, settings.columns, headers, shared_columns or {}, columns_option)
        folders = [file.parent for file in table.files]
        reader = MediaReader(next(iter(folders), None), media_roots, allow_urls, len(set(folders)) <= 1)
        reward_reads_row |= any(environment.names_one_of(table.columns) for environment in environments.values())
        reward_reads_row |= toolbox is not None and toolbox.reads(table.columns)
        kind = layout_of(table)
        is_setup = kind is OwnRows and toolbox is not None and toolbox.own_environment is not None
        layout = (SetupRows if is_setup else kind)(table, reader, reward_reads_row, needs)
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
        needs=needs,
    )
    check_teacher_columns(name, layout, needs)
    source.check_columns()
    for environment in environments.values():
        columns = layout.table.columns if isinstance(layout, TableLayout) else ()
        environment.check_criteria(columns, name)
        if isinstance(layout, TableLayout):
            environment.check_criteria_keys(partial(_readable_rows, layout.table), name)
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


def _readable_rows(table: ProcessedTable) -> Iterator[Row]:
    for index in range(len(table)):
        with suppress(OmniError):  # a bad row is named later
            yield table.row(index)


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


def _check_blank(rewards: Sequence[RewardSettings] | None, toolbox: Toolbox | None, needs: Needs) -> None:
    require(
        toolbox and toolbox.environment,
        f"{Blank.name} has empty prompts, for an environment to fill. Set data.environment, or give other data.",
    )
    require(
        not needs.answers or (rewards and NEED_ANSWERS.isdisjoint(part.name for part in rewards)),
        f"{Blank.name} has no answers to compare a response with. Add `get_reward` to the environment, or set "
        "data.rewards to rewards that need no answer.",
    )


def _generated_layout(settings: DatasetSettings, default_split: str) -> Layout:
    require(settings.path in _GENERATED, f"There is no data set {settings.path}. Choose from: {', '.join(_GENERATED)}.")
    require(
        not (settings.subset or settings.processor or settings.columns),
        f"{settings.path} is generated, so it takes no `subset`, `processor` or `columns`. Remove them.",
    )
    return _GENERATED[settings.path](settings.split or default_split)
