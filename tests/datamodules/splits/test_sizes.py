"""The remark on a validation set that is too small for a steady figure."""

import logging
import re

import pytest

from tests.datamodules.samples import ready, rows, validation


@pytest.fixture
def remarks(caplog):
    caplog.set_level(logging.INFO, "omni")
    return lambda: [(record.levelname, record.message) for record in caplog.records if "too few" in record.message]


def test_it_says_how_coarse_the_figure_is(remarks):
    ready(rows("train", 9), rows("check", 4))
    assert remarks() == [
        (
            "WARNING",
            "Validation on `check` has only 4 rows, too few for a steady figure: one row moves the accuracy by 0.25, "
            "and chance by up to 0.35. Give data.val 30 rows or more.",
        )
    ]


def test_the_fraction_that_it_advises_ends_it(remarks, caplog):
    count = len(validation(ready(rows("sums", 200))))
    ((_, text),) = remarks()
    assert f"only {count} held-out rows" in text
    caplog.clear()
    ready(rows("sums", 200), val_fraction=float(re.search(r"data.val_fraction to (\S+)", text)[1]))
    assert remarks() == []


@pytest.mark.parametrize("val", [None, "builtin:colors"])
def test_a_limit_that_the_user_has_set_is_named_and_is_no_warning(remarks, val):
    ready(rows("sums", 1000), val, max_val_prompts=2)
    ((level, text),) = remarks()
    assert (level, text.endswith("Raise data.max_val_prompts to 30 or more.")) == ("INFO", True)


def test_enough_rows_or_none_get_no_remark(remarks):
    ready(rows("train", 9), rows("check", 30))
    ready(rows("train", 9), val_fraction=0)
    assert remarks() == []
