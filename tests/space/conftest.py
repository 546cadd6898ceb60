import re

import pytest

from tune_harness.space import Space
from tune_harness.space.overrides import parse_assignment


@pytest.fixture
def load(tmp_path):
    """Load a space from YAML text and assignments. `data: digits` is added if the text has no kind."""

    def load_text(text, *assignments):
        if not re.search("data|objective:|command:", text, re.IGNORECASE):
            text = f"data: digits\n{text}"
        (tmp_path / "space.yaml").write_text(text)
        return Space.load(tmp_path / "space.yaml", map(parse_assignment, assignments))

    return load_text
