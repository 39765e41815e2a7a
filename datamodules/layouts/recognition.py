"""From a data set's settings to the layout that reads its files."""

from omni.datamodules.layouts.base import TableLayout
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.layouts.geometry3k import Geometry3k
from omni.datamodules.layouts.gym import Gym
from omni.datamodules.layouts.helpsteer3 import HelpSteer3
from omni.datamodules.layouts.mmpr import Mmpr
from omni.datamodules.layouts.rows import OwnRows, Tulu3
from omni.datamodules.layouts.verl import Verl
from omni.datamodules.tables.processing import ProcessedTable

# The first that fits is taken. These may carry a `question` column beside their own.
_WITH_A_PROMPT: tuple[type[TableLayout], ...] = (Gym, Mmpr, Verl, Tulu3)
LAYOUTS: tuple[type[TableLayout], ...] = (*_WITH_A_PROMPT, Clevr, Geometry3k, HelpSteer3)


def layout_of(table: ProcessedTable) -> type[TableLayout]:
    """A published layout if the columns are its own, and else that of users' rows."""
    if {"question", "messages"} & table.mapping.keys():
        return OwnRows
    layouts = _WITH_A_PROMPT if {"question", "messages"} & set(table.columns) else LAYOUTS
    return next((layout for layout in layouts if layout.fits(table)), OwnRows)
