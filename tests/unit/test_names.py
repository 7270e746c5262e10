"""A class can be found by its name alone."""

import re
from collections import Counter
from pathlib import Path

import gpumon


def test_no_class_name_is_used_twice():
    texts = (path.read_text("utf-8") for path in Path(gpumon.__file__).parent.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []
