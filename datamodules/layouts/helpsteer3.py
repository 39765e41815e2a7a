"""HelpSteer3, as in the subset `preference` of `nvidia/HelpSteer3`."""

from omni.datamodules.columns.chat import read_chat
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.tables.values import Row, verbatim
from omni.modules.errors import OmniError


class HelpSteer3(TableLayout):
    """The prompt is the context alone. The preferred response, the first on a tie, is only ever the answer."""

    title = "HelpSteer3"
    columns = frozenset({"context", "response1", "response2", "overall_preference"})
    notes = ("domain", "language", "individual_preference")
    rewards = (RewardSettings("code_jaccard"),)
    marked = ()
    check_at_start = True

    def read(self, row: Row) -> Example:
        preference = row.get("overall_preference")
        if not isinstance(preference, int | float):
            raise OmniError(f"`overall_preference` must be a number, not {preference!r}.")
        column = "response1" if preference <= 0 else "response2"
        preferred = verbatim(row.get(column), column)
        turns, inline = read_chat(row.get("context"), "context")
        return Example(turns, self.media_of(row, inline), preferred, preferred)
