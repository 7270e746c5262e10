"""Winners at work, on real Triton kernels in the interpreter."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from probe_support import JOBS
from support import Run, gpumon, write_spec

NAMES = ["simple", "with_helper", "hooked", "nameless_hook", "layered", "pruned"]
SMALL, LARGE = dict.fromkeys(NAMES, 16), dict.fromkeys(NAMES, 256)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    run = tmp_path_factory.mktemp("winners") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUMON_HOME", str(run.parent / "home"))
        done = gpumon("run", "--out", run, "--", sys.executable, JOBS / "triton_kinds.py")
    assert json.loads(done.stdout) == [SMALL, LARGE, 36]
    return run


@pytest.fixture
def kernels(tmp_path):
    return shutil.copy(JOBS / "triton_kinds.py", tmp_path / "triton_kinds.py")


def python(code):
    """What it left in ``found``, and its stderr."""
    code = f"import json, os\nos.environ['TRITON_INTERPRET'] = '1'\n{textwrap.dedent(code)}"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nprint(json.dumps(found))"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_apply_uses_the_nearest_winner_and_times_nothing(tuned, kernels):
    gpumon("export", tuned, "-o", "winners.py")
    kernels.write_text(
        kernels.read_text().replace("    fill(out, n, B", "\n    # why\n    fill(out, n, B")
    )
    found, errors = python("""
        import winners
        winners.apply()
        from triton_kinds import *
        found = {"near": [launch_all(n) for n in (128, 500, 600, 9000)], "benched": len(benched)}
        found["subclass"] = layered.fn.calls, len(layered.fn.configs), layered.fn.best_config.kwargs
        found["pruned"] = launch(pruned, 2047, limit=64), launch(pruned, 2048, limit=64)
        config = winners.config("hooked", n=100, dtype=torch.float32)
        found["config"] = launch(hooked.fn, 64, torch.ones(1), **config)
        found["quiet"] = len(benched)
        found["other dtype"] = launch(simple, 512, dtype=torch.int32), len(benched)
    """)
    assert found == {
        "near": [SMALL, SMALL, LARGE, LARGE],
        "benched": 0,
        "subclass": [4, 3, {"BLOCK": 256}],
        "pruned": [16, 16],
        "config": 16,
        "quiet": 0,
        "other dtype": [64, 3],
    }
    (line,) = errors.splitlines()
    assert "simple" in line and "dtypes" in line


def test_a_job_is_told_which_winners_it_used(tuned, kernels):
    text = (
        kernels.read_text()
        .replace("tl.constexpr(2)", "tl.constexpr(3)")
        .replace("\nbenched,", "\nn = 5\nbenched,")
    )
    text = text.replace('"pruned": launch(pruned, n, limit=256),', "")
    kernels.write_text(text.replace("launch_all(2048)", "launch_all(2000), launch(simple, 512)"))
    gpumon("export", tuned, "-o", "tuned.gpumon")
    done = gpumon("run", "--winners", "tuned.gpumon", "--out", "run", "--", sys.executable, kernels)
    assert json.loads(done.stdout)[2:] == [64, 9]
    timed = {(best["kernel"], best["shape"]["n"]) for best in Run("run").report()["best"]}
    assert timed == {("with_helper", 128), ("with_helper", 2000), ("simple", 512)}
    for text in (done.stderr, gpumon("report", "run").stdout):
        assert "with_helper: a launch goes without its winner, since the kernel has changed" in text
        assert (
            "Winners used: hooked, layered, nameless_hook, simple. "
            "Not used: with_helper. Never launched: pruned." in text
        )


def test_the_triton_lines_run_where_they_are_pasted(tuned, kernels):
    lines = gpumon("report", tuned, "--triton").stdout
    hooked = [line for line in lines.splitlines() if "# hooked n=2048" in line]
    assert "# nameless_hook n=128" in lines and "pre_hook has no name" in lines
    found, _ = python(f"""
        from triton_kinds import *
        everything = eval("[" + {lines!r} + "]")
        again = triton.autotune(eval("[" + {hooked[0]!r} + "\\n]"), ["n"])(hooked.fn)
        found = len(everything), launch(again, 300, torch.zeros(1))
        assert again.configs[0] in hooked.configs
    """)
    assert found == [10, 256]


def test_a_sweep_s_winners_reach_the_kernels_that_its_spec_launched(kernels, tune, tmp_path):
    body = """
    from triton_kinds import hooked, launch, plain, simple, torch

    @gpumon.kernel({"BLOCK": [32]}, [{"size": 512}])
    def decorated(config, shape, device):
        return lambda: launch(hooked, shape["size"], torch.zeros(1))

    @gpumon.kernel({"block": [128]}, [{"size": 512}])
    def both(config, shape, device):
        def run():
            launch(plain, shape["size"], BLOCK=config["block"], num_warps=2)
            launch(simple.fn, shape["size"], BLOCK=config["block"])
        return run
    """
    run = tune(write_spec(tmp_path, body), "--device", "interpreter", "--workers", 1)
    gpumon("export", run.path, "-o", "winners.py")
    found, errors = python("""
        from triton_kinds import *
        found = {"before": launch(simple, 512)}
        import winners
        winners.apply()
        found["autotuned"] = launch(simple, 512), launch(simple, 2048)
        found["plain"] = launch(plain, 512, BLOCK=32), launch(plain, 512, 32)
        found["fixed grid"] = [launch(plain, 512, BLOCK=n, grid=(512 // n,)) for n in (256, 128)]
        found["other size"] = launch(plain, 1024, BLOCK=32)
        found["one key"] = [launch(hooked, 512, torch.zeros(size)) for size in (1, 2, 1)]
        found["config"] = winners.config("both", size=9)
    """)
    assert found == {
        "before": 64,
        "autotuned": [128, 256],
        "plain": [128, 128],
        "fixed grid": [256, 128],
        "other size": 32,
        "one key": [32, 64, 32],
        "config": {"block": 128},
    }
    assert len(errors.splitlines()) == 3
    lines = gpumon("report", run.path, "--triton").stdout
    assert "# For plain:\ntriton.Config({'BLOCK': 128}, num_warps=2)," in lines
    assert "'KIND': triton.language.float32" in lines and "pre_hook=set_flag" in lines


def test_the_winners_in_triton_s_log_are_used_with_a_warning(kernels, tmp_path):
    (tmp_path / "triton.log").write_text(
        "Triton autotuning for function hooked,\n"
        "with key as (100, 'torch.float32', 'torch.float32'),\nfinished after 3.10s,\n"
        "best config selected: BLOCK: 256, KIND: fp32, PAIR: (1, 0), WORD: fp32, num_warps: 4, "
        "num_ctas: 1, num_stages: 3, maxnreg: None;\n"
    )
    gpumon("export", "triton.log", "-o", "winners.py")
    found, errors = python("""
        from triton_kinds import *
        import winners
        winners.apply()
        found = launch(hooked, 128, torch.zeros(1)), len(benched)
    """)
    assert found == [256, 0] and "recorded no GPU or source" in errors
