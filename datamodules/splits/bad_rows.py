"""How many rows of a data set may be skipped."""

from collections.abc import Mapping

from omni.modules.errors import require

MAX_BAD_FRACTION = 0.05

_FEWEST_SEEN = 400  # a share of fewer rows would stop a run on chance alone
_EXAMPLES = 5


class BadRows:
    """The unusable rows of one data set. All ranks learn of the same ones in the same order, so all decide alike."""

    def __init__(self, name: str, total: int, max_fraction: float) -> None:
        self._name = name
        self._total = total
        self._max_fraction = max_fraction
        self._faults: dict[str, str] = {}
        self._seen = 0
        self._at_start = 0  # those that were found by reading every row

    def add_from_all(self, faults: Mapping[str, str]) -> None:
        """Notes the faults that reading every row has found. `faults` holds the cause for each row's id."""
        self.add(faults, self._total)
        self._at_start = len(self._faults)
        self._seen = 0

    def add(self, faults: Mapping[str, str], seen: int) -> None:
        """Notes faults among the first `seen` rows. Raises once they are more than the allowed share."""
        self._faults |= faults
        self._seen = max(self._seen, seen)  # a validation knows only its own few rows
        sample = min(max(self._seen, _FEWEST_SEEN), self._total)
        share = self._at_start / self._total + (len(self._faults) - self._at_start) / sample
        require(
            round(share, 12) <= self._max_fraction,
            f"{self.summary(self._seen)}\nThat is more than data.max_bad_fraction ({self._max_fraction:g}) "
            "lets a run skip. Mend them, or raise that. `omni check` lists them all.",
        )

    def summary(self, seen: int) -> str:
        """How many rows are bad, with a few examples."""
        rows = f"the {self._total} rows of `{self._name}`"
        if seen < self._total:
            rows = f"the rows of `{self._name}`, {seen} of which have been drawn,"
        latest = list(self._faults.items())[self._at_start :] or list(self._faults.items())
        listing = "\n".join(f"  {name}: {fault}" for name, fault in latest[:_EXAMPLES])
        return f"{len(self._faults)} of {rows} cannot be used:\n{listing}"
