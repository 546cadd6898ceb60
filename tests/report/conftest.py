from contextlib import closing

import pytest

from tests.report.browser import CHROMIUM, Browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("no Chromium")
    with closing(Browser(tmp_path_factory.mktemp("profile"))) as browser:
        yield browser
