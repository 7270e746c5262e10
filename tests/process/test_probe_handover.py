"""Whatever tasks leave for later tasks, a cap changes none of their results."""

import subprocess
import sys
import textwrap

import pytest
from pool_cases import KEPT, REPLACED
from probe_support import other_pythons, probe_fixture  # noqa: F401

MAIN = """
if __name__ == "__main__":
    import multiprocessing
    pool = multiprocessing.get_context(sys.argv[1]).Pool(1, globals().get("init"))
    results = pool.map(task, range(6), 1)
    pool.close(), pool.join()
    print(*results, sep="\\n")
"""


def ways(name):
    """A hoard is told by bytecode, which differs with the version of Python."""
    others = [(python, "fork") for python in other_pythons()]
    if "hoard" in name:
        return [(sys.executable, "fork"), *others]
    return [(sys.executable, "spawn"), *others[len(name) % 2 :][:1]]


def compare(probe, case, python, method):
    script = probe.script(textwrap.dedent(case) + MAIN)
    (probe.folder / "loud.py").write_text("print('imported')")
    plain = subprocess.run(
        [python, script, method], cwd=probe.folder, capture_output=True, text=True
    )
    assert plain.returncode == 0, plain.stderr
    probe.control(max_tasks=2)
    assert (probe.run(script, method, python=python), probe.errors) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("name", REPLACED)
def test_a_successor_carries_on_where_its_worker_stopped(probe, name):
    for python, method in ways(name):
        compare(probe, REPLACED[name], python, method)
        assert [each["why"] for each in probe.of("kept")] == [], python
        assert len(probe.of("retired")) == 3 and len(probe.of("keeper")) == 1


@pytest.mark.parametrize("name", KEPT)
def test_a_worker_stays_if_a_successor_would_differ(probe, name):
    words, case = KEPT[name]
    for python, method in ways(name):
        compare(probe, case, python, method)
        (kept,) = probe.of("kept")
        assert words in kept["why"] and (kept["reason"], kept["remedy"]) == ("max_tasks", "opt_in")
        assert not probe.of("retired")
