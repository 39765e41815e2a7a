from functools import cache, partial

import pytest

from tests.app.report import browser as browsers
from tests.app.report.pages import write_page


@pytest.fixture(scope="package", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, tmp_path_factory):
    """The tab of each browser in turn, which is started once."""
    with getattr(browsers, request.param)(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def tab(browser):
    """A browser's tab. The page that a test leaves in it must be sound."""
    yield browser
    browser.assert_sound()


@pytest.fixture(scope="package")
def page(tmp_path_factory):
    """The page about the runs that `pages.RUNS` has under the given names, written once."""
    return cache(partial(write_page, tmp_path_factory.mktemp("pages")))
