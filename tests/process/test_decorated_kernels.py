"""Specs of Triton kernels as a library decorates them, and libraries that ask for the GPU."""

import subprocess
import sys

import pytest
from support import gpumon, write_spec

pytest.importorskip("triton")

LIBRARY = """\
import torch, triton, triton.language as tl

class Tuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, EXTRA=1000, **kwargs)

def mark(named):
    named["out"][3] = named["BLOCK"]

def configs():
    return [triton.Config({"BLOCK": block}, pre_hook=mark) for block in (16, 32)]

@triton.jit
def plain(out, BLOCK: tl.constexpr, HALF: tl.constexpr = 0, EXTRA: tl.constexpr = 0):
    tl.store(out, BLOCK)
    tl.store(out + 1, HALF)
    tl.store(out + 2, EXTRA)

@triton.autotune([triton.Config({"BLOCK": block}) for block in (7, 9)], key=[])
@triton.jit
def helper(out, BLOCK: tl.constexpr):
    tl.store(out + 4, BLOCK)

halved = triton.heuristics({"HALF": lambda named: named.get("BLOCK", 2) // 2})
inner = triton.autotune(configs(), key=[])(halved(plain))
outer = halved(triton.autotune(configs(), key=[])(plain))
derived = Tuner(plain, plain.arg_names, configs(), [], None, None)

def public(out):
    helper[(1,)](out)
    inner[(1,)](out)
"""
SPEC = """
import torch, triton
from library import *

def case(name, launch):
    def run():
        launch(out := torch.zeros(5, dtype=torch.int32))
        note("seen", f"{name} {out.tolist()}")
    return run

@gpumon.kernel(space=inner.configs)
def own_configs(config, shape, device):
    return case("own_configs", lambda out: inner[(1,)](out, **config))

@gpumon.kernel(space={"BLOCK": [64]})
def wider(config, shape, device):
    return case("wider", lambda out: (helper[(1,)](out), outer[(1,)](out, **config)))

@gpumon.kernel(space={"BLOCK": [64]})
def subclass(config, shape, device):
    return case("subclass", lambda out: derived[(1,)](out, BLOCK=config["BLOCK"]))

@gpumon.kernel(space=[triton.Config({"BLOCK": 8}, pre_hook=mark), triton.Config({"BLOCK": 4})])
def hooked(config, shape, device):
    return case("hooked", lambda out: plain[(1,)](out, **config))

@gpumon.kernel(space=inner.configs[1:])
def through_a_function(config, shape, device):
    return case("through_a_function", public)

@gpumon.kernel(space={"BLOCK": [128]})
def by_name(config, shape, device):
    return case("by_name", lambda out: plain[(1,)](out, 2))

@gpumon.kernel(space={"BLOK": [128], "num_warps": [2]})
def misspelt(config, shape, device):
    return case("misspelt", public)

@gpumon.kernel(space=outer)
def elsewhere(config, shape, device):
    return int

@triton.jit
def even(BLOCK: tl.constexpr):
    tl.static_assert(BLOCK % 2 == 0, "BLOCK must be even")

@triton.jit
def calls_even(BLOCK: tl.constexpr):
    even(BLOCK)

@gpumon.kernel(space={"kernel": [even, calls_even]})
def asserted(config, shape, device):
    return lambda: config["kernel"][(1,)](3)
"""


def errors_of(run, kernel):
    trials = run.state.trials.latest
    return [t.outcome.error.partition("\n")[0] for t in trials if t.candidate.kernel == kernel]


def test_the_config_takes_the_place_of_the_librarys_tuning(tmp_path, tune):
    (tmp_path / "library.py").write_text(LIBRARY)
    run = tune(write_spec(tmp_path, SPEC), "--device", "interpreter", "--workers", 1)
    assert set((tmp_path / "seen").read_text().splitlines()) == {
        "own_configs [16, 8, 0, 16, 0]",
        "own_configs [32, 16, 0, 32, 0]",
        "wider [64, 32, 0, 64, 7]",
        "subclass [64, 0, 1000, 64, 0]",
        "hooked [8, 0, 0, 8, 0]",
        "hooked [4, 0, 0, 0, 0]",
        "through_a_function [32, 16, 0, 32, 7]",
        "by_name [128, 0, 0, 0, 0]",
        "misspelt [16, 8, 0, 16, 7]",
    }
    assert "run() did not launch" in errors_of(run, "elsewhere")[0]
    assert errors_of(run, "misspelt") == ["TypeError: plain has no parameter BLOK"]
    assert ["BLOCK must be even" in each for each in errors_of(run, "asserted")] == [True] * 2


ASKS_FOR_THE_GPU = """
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 9)
assert torch.cuda.get_device_properties(0).shared_memory_per_block_optin == 99 << 10
assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] == 99 << 10

@triton.autotune([triton.Config({"BLOCK": n}, num_warps=1) for n in (4096, 32, 512)], key=[])
@triton.jit
def normalise(x, BLOCK: tl.constexpr):
    row = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), row / tl.sum(row))

def normalised(x):
    assert x.is_cuda
    with torch.cuda.device(x.device.index):
        normalise[(1,)](x.to("cuda").cuda())
"""
COMPILED = """
import torch, triton, triton.language as tl
from library import normalise, normalised

@gpumon.kernel(space=normalise.configs)
def k(config, shape, device):
    if torch.cuda.is_available():  # as a spec may, from before this was true of a target
        torch.cuda.reset_peak_memory_stats()
        torch.set_default_device("cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.Event().record(torch.cuda.current_stream())
        drawn = torch.randn(4, generator=torch.Generator("cuda"), pin_memory=True).pin_memory()
        assert isinstance(torch.default_generator, torch.Generator) and drawn.to(0) is drawn
    return lambda: normalised(torch.ones(4096, device="cuda"))

@gpumon.kernel(space={"BLOCK": [16, 8]}, shapes=[{"n": 1}, {"n": 2}])
def crashes(config, shape, device):
    if config["BLOCK"] == 8:
        __import__("os").abort()
    return lambda: normalise[(1,)](torch.ones(16), **config)

"""


def test_a_library_that_asks_for_the_gpu_is_compiled_and_ranked_for_a_target(tmp_path, tune):
    (tmp_path / "library.py").write_text(LIBRARY + ASKS_FOR_THE_GPU)
    spec = COMPILED + SPEC[SPEC.index("@triton.jit\ndef even") :]
    run = tune(write_spec(tmp_path, spec), "--target", "cuda:89", "--workers", 1)
    report = run.report()
    ranked = [(r["rank"], r["config"]["BLOCK"]) for r in report["compiled"] if r["kernel"] == "k"]
    assert ranked == [(1, 32), (2, 512), (3, 4096)] and report["best"] == []
    assert run.stdout.index("BLOCK=32") < run.stdout.index("BLOCK=4096")
    trials = run.state.trials.latest
    assert {(each.timing, each.outcome.time_ms) for each in trials} == {("compile_only", None)}
    crashed = [each.outcome for each in trials if each.outcome.status == "crashed"]
    assert [(each.resources, each.compile_ms) for each in crashed] == [(None, None)] * 2
    assert ["BLOCK must be even" in each for each in errors_of(run, "asserted")] == [True] * 2


def test_a_spec_that_fails_to_load_shows_the_users_frames_and_none_of_gpumons(tmp_path):
    library = "def load():\n    try:\n        {}['gpu']\n    except KeyError as error:\n"
    (tmp_path / "library.py").write_text(f"{library}        raise OSError('no') from error\nload()")
    (tmp_path / "spec.py").write_text("\nimport library\n")
    shown = gpumon("tune", "spec.py", expect=2).stderr
    assert 'library.py", line 5, in load' in shown and "KeyError: 'gpu'" in shown
    assert shown.endswith("spec.py:2: OSError: no\n")
    assert "loader.py" not in shown and "importlib" not in shown


TUNED_IN_THE_SPEC = """
import triton, triton.language as tl

def hook(named):
    named["out"][1] = 1

def configs():
    return [triton.Config({"BLOCK": block}, pre_hook=hook) for block in (16, 32)]

@triton.heuristics({"HALF": lambda named: 2})
@triton.autotune(configs=configs(), key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr, HALF: tl.constexpr):
    tl.store(out, BLOCK + 5)

@gpumon.kernel(space=fill, shapes=[{"dtype": tl.float16}])
def k(config, shape, device):
    return lambda: fill[(1,)](None, **config)
"""
DIGESTS = """
import sys
from gpumon.spec import MARKED
from gpumon.worker.loader import load_spec
for old, new in [("", ""), ("(16, 32)", "(8, 16, 32)"), ("+ 5", "+ 6"), ("[1] = 1", "[1] = 2")]:
    MARKED.clear()
    print(load_spec(sys.argv[1], open(sys.argv[1]).read().replace(old, new).encode()).code["k"])
"""


def test_a_config_added_to_a_tuner_keeps_results_and_an_edited_kernel_or_hook_does_not(tmp_path):
    command = [sys.executable, "-c", DIGESTS, write_spec(tmp_path, TUNED_IN_THE_SPEC)]
    first, *later = subprocess.check_output(command).split()
    assert [each == first for each in later] == [True, False, False]
