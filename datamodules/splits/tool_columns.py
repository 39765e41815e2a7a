"""Notices the columns by which verl and TRL give each row its own tools or environment. Omni does not follow them."""

from collections.abc import Mapping
from contextlib import suppress

from omni.datamodules.columns.advice import unused_flag
from omni.datamodules.layouts.base import TableLayout
from omni.datamodules.layouts.verl import Verl
from omni.datamodules.tools.toolbox import Toolbox
from omni.modules.errors import OmniError


def remarks_on_tool_columns(layout: TableLayout, toolbox: Toolbox | None) -> dict[str, str]:
    """What to tell the user, by column."""
    if toolbox is None and (column := _asks_for_tools(layout)):
        return {
            column: f"`{column}` says that the rows are meant for verl's tools, but the run has none, so each rollout "
            f"is a single turn. Set data.tools or data.environment, or add {unused_flag(layout.table, column)}."
        }
    environment = toolbox and toolbox.own_environment
    if environment and "environment" in layout.found.unused and _has_several(layout, "environment"):
        return {
            "environment": f"the column `environment` has several values, but all rows are played in "
            f"`{environment.name}`. Make a data set for each value, with its own `environment`. If one class serves "
            f"all, add {unused_flag(layout.table, 'environment')}."
        }
    return {}


def _asks_for_tools(layout: TableLayout) -> str | None:
    if not isinstance(layout, Verl):
        return None
    values = {name: cells for name, cells in layout.found.values.items() if name not in layout.table.declared_unused}
    if any(cell != "single_turn_agent" for cell in values.get("agent_name", ())):
        return "agent_name"
    infos = [cell for cell in values.get("extra_info", ()) if isinstance(cell, Mapping)]
    return "extra_info" if any(info.get("tools_kwargs") or info.get("interaction_kwargs") for info in infos) else None


def _has_several(layout: TableLayout, column: str) -> bool:
    """It reads all rows if it must, since those of one environment often stand together."""

    def look() -> bool:
        seen = set()
        for index in range(len(layout)):
            with suppress(OmniError):  # a bad row is named elsewhere
                seen.add(str(layout.table.row(index).get(column)))
            if len(seen) > 1:
                return True
        return False

    return layout.table.remembered(("has several", column), look)
