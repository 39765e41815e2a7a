"""From a data set's settings to the layout that reads its files."""

from omni.datamodules.columns.chat import is_conversation
from omni.datamodules.layouts.base import TableLayout
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.layouts.geometry3k import Geometry3k
from omni.datamodules.layouts.gym import Gym
from omni.datamodules.layouts.helpsteer3 import HelpSteer3
from omni.datamodules.layouts.mmpr import Mmpr
from omni.datamodules.layouts.rows import OwnRows, Tulu3
from omni.datamodules.layouts.verl import Verl
from omni.datamodules.tables.processing import ProcessedTable
from omni.datamodules.tables.table import ARROW, suffix

# The first that fits is taken. These may carry a `question` column beside their own.
_WITH_A_PROMPT: tuple[type[TableLayout], ...] = (Gym, Mmpr, Verl, Tulu3)
LAYOUTS: tuple[type[TableLayout], ...] = (*_WITH_A_PROMPT, Clevr, Geometry3k, HelpSteer3)


def layout_of(table: ProcessedTable) -> type[TableLayout]:
    """A published layout if the columns are its own, and else that of users' rows."""
    if {"question", "messages"} & table.mapping.keys():
        return OwnRows
    has_prompt = {"question", "messages"} & set(table.columns) or _was_given_a_prompt(table)
    return next((layout for layout in (_WITH_A_PROMPT if has_prompt else LAYOUTS) if layout.fits(table)), OwnRows)


def _was_given_a_prompt(table: ProcessedTable) -> bool:
    """Whether a script for TRL has added a conversation as `prompt`, beside what may be a published layout's columns.

    That counts for a `Dataset` and its saved folder. Runs have begun on files of the other formats, which therefore
    keep the published layout, with a warning that the model is not shown `prompt`.
    """
    is_dataset = all(suffix(file) == ARROW for file in table.files)
    return is_dataset and "prompt" in table.columns and is_conversation(table.unmapped_example().get("prompt"))
