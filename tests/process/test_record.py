"""``gpumon.record`` in a job under ``gpumon run``."""

import collections
import sys
import textwrap

from probe_support import every_python
from support import Run, gpumon

from gpumon.protocol.events import Trial


def recorded(tmp_path, body, *python):
    (script := tmp_path / "job.py").write_text(textwrap.dedent(body))
    gpumon("run", "--out", "run", "--", *python, script)
    return Run("run")


def test_every_trial_arrives_from_threads_and_subprocesses(tmp_path):
    body = """
    import multiprocessing, subprocess, sys, threading
    import numpy as np
    import gpumon

    def search(kernel, count=50):
        for i in range(count):
            gpumon.record(kernel, {"i": i}, time_ms=1 + abs(i - 7), shape={"n": 512})

    if __name__ == "__main__":
        workers = [threading.Thread(target=search, args=(f"thread{n}",)) for n in range(2)]
        for method in ("fork", "spawn"):
            context = multiprocessing.get_context(method)
            workers.insert(0, context.Process(target=search, args=(method,)))
        for each in workers:
            each.start()
        for each in workers:
            each.join()
        code = "import gpumon; gpumon.record('isolated', {'i': 7}, 1)"
        subprocess.run([sys.executable, "-I", "-c", code], check=True)
        for time_ms in (None, np.nan, np.float32("inf"), np.float32(0.5)):
            config = {"i": np.int64(7), "tile": (1, 2), "kind": np.float16, "eps": np.nan}
            gpumon.record("odd", config, time_ms=time_ms, shape={"n": np.array(3)})
        search("flood", 6000)  # more than the socket and the backlog hold
    """
    run = recorded(tmp_path, body, sys.executable)
    counts = collections.Counter(each.candidate.kernel for each in run.events(Trial))
    each_50 = dict.fromkeys(["thread0", "thread1", "fork", "spawn"], 50)
    assert counts == {**each_50, "isolated": 1, "odd": 4, "flood": 6000}
    report = run.report()
    assert report["trials"]["failed"] == 3
    assert {best["config"]["i"] for best in report["best"]} == {7}
    (odd,) = (best for best in report["best"] if best["kernel"] == "odd")
    assert (odd["shape"], odd["time_ms"]) == ({"n": 3}, 0.5)
    assert odd["config"] == {"i": 7, "tile": [1, 2], "kind": "float16", "eps": "nan"}


@every_python
def test_the_job_s_python_needs_no_gpumon(tmp_path, python):
    run = recorded(tmp_path, "import gpumon; gpumon.record('k', {'i': 1}, time_ms=2)", python)
    assert [(best["config"], best["time_ms"]) for best in run.report()["best"]] == [({"i": 1}, 2)]
