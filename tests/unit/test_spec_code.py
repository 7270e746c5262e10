"""Which edits of a spec leave its earlier results good."""

import sys

import pytest

from gpumon import spec
from gpumon.worker.loader import load_spec

SPEC = """\
'''A spec.'''
import gpumon
from functools import partial

SCALE = 2
SIZES = [1, 2]
SHAPES = []
for size in SIZES:
    SHAPES.append({"n": size})
PLUGINS = {}

def register(function):
    PLUGINS[0] = function
    return function

@register
def plugin():
    return 10

def blocks():
    return [8, 16]

def helper(n):
    return n * SCALE + PLUGINS[0]()

def only_b():
    return 20

@gpumon.kernel(space={"block": blocks()}, shapes=SHAPES, where=lambda c, s: True)
def a(config, shape, device):
    return lambda: helper(shape["n"])

@gpumon.kernel({"f": [partial(max, 1), lambda x: x + 1], "g": [3]})
def b(config, shape, device):
    return lambda: config["f"](only_b() + plugin())

def make(offset):
    @gpumon.kernel(space={"i": [made for made in (5, 6)]})
    def c(config, shape, device):
        return lambda: offset
    return c

made = make(30)
"""
ADDED = "\n@gpumon.kernel(space={'i': [1]})\ndef d(config, shape, device):\n    return int\n"


@pytest.fixture
def digests(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "addaudithook", lambda hook: None)  # which would outlast the test
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text):
        spec.MARKED.clear()
        return load_spec(str(tmp_path / "edited.py"), text.encode()).code

    yield load
    spec.MARKED.clear()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("[8, 16]", "[4, 8, 16]", ""),
        ('"g": [3]', '"g": [3, 4]', ""),
        ("(5, 6)", "(5, 6, 7)", "b"),
        ("SIZES = [1, 2]", "SIZES = [0, 1, 2]", ""),
        ("PLUGINS = {}", "SHAPES += [{'n': 9}]\nPLUGINS = {}", ""),
        ("shapes=SHAPES", "shapes=[*SHAPES, {'n': 9}]", ""),
        ("c, s: True", "c, s: s['n'] > 1", ""),
        ("'''A spec.'''", "# A comment\n'''Other words.'''", ""),
        ("made = make(30)\n", f"made = make(30)\n{ADDED}", ""),
        ("SCALE = 2", "SCALE = 2.0", "a"),
        ("n * SCALE", "n + SCALE", "a"),
        ('helper(shape["n"])', 'helper(shape["n"] + len(SIZES))', "a"),
        ("return 20", "return 21", "b"),
        ("x + 1", "x + 2", "b"),
        ("return 10", "return 11", "abc"),
        ("make(30)", "make(31)", "abc"),
        ("import gpumon\n", "import gpumon\nimport os\nos.getpid()\n", "abc"),
    ],
)
def test_only_an_edit_of_what_a_kernel_runs_changes_its_digest(digests, old, new, changed):
    assert old in SPEC
    before, after = digests(SPEC), digests(SPEC.replace(old, new))
    assert "".join(name for name in before if before[name] != after[name]) == changed


@pytest.mark.parametrize("use", ["len(SIZES)", "globals()['SIZES']", "len(SHAPES)"])
def test_a_list_of_shapes_that_a_kernel_also_reads_is_part_of_its_code(digests, use):
    text = SPEC.replace('helper(shape["n"])', use)
    assert digests(text)["a"] != digests(text.replace("[1, 2]", "[1, 2, 3]"))["a"]
