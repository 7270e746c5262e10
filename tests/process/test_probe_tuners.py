"""The real Triton, tinygrad and Inductor, reported and replayed from inside the job."""

import json
import signal

from probe_support import JOBS, needs, needs_version, probe_fixture  # noqa: F401


def skip_keys(probe, keys):
    lines = [json.dumps({"key": key, "skip": True}) + "\n" for key in keys]
    with (probe.folder / "replay.jsonl").open("a") as file:
        file.writelines(lines)


@needs("triton")
def test_a_triton_script_whose_configs_abort_ends_with_the_right_winner(probe):
    def tried():
        return [(each["config"]["BLOCK"], each.get("time_ms")) for each in probe.candidates()]

    for expected in ([(16, 4.0), (32, None)], [(64, 2.0), (128, 1.0), (256, None)]):
        probe.run(JOBS / "triton_aborts.py", expect=-signal.SIGABRT)
        assert tried() == expected
        probe.remember()
    assert probe.run(JOBS / "triton_aborts.py") == "winner BLOCK=128, result correct\n"
    assert tried() == [(512, 3.0)] and len(probe.of("replayed")) == 5
    (last,) = probe.candidates()
    assert (last["kernel"], last["device"], last["timing"]) == ("add", "cpu", "interpreted")
    assert (last["shape"], last["spread_ms"]) == ({"size": 512, "dtype": "float32"}, 1.5)
    assert probe.of("hooked") and not probe.misfits()


SCALARS = """
    os.environ["TRITON_INTERPRET"] = "1"
    import triton, triton.language as tl
    from triton.runtime.errors import OutOfResources

    SCALE = tl.constexpr(2)
    launched = []

    def do_bench(launch, quantiles):
        launch()
        return TIMES[launched[-1]]()

    def fail(error):
        raise error

    @triton.jit
    def helper(n):
        return n * SCALE

    configs = [triton.Config({"B": b}, pre_hook=lambda a: launched.append(a["B"])) for b in (1, 2)]

    @triton.autotune(configs, key=["n"], do_bench=do_bench)
    @triton.jit
    def kernel(n, B: tl.constexpr):
        helper(n + 1)
"""


def scalars(times, n=8):
    return f"{SCALARS}\n    TIMES = {times}\n    kernel[(1,)]({n})\n    print(launched[-1])\n"


@needs("triton")
def test_triton_s_reasons_for_failing_are_reported_and_its_exceptions_pass_through(probe):
    script = scalars("{1: lambda: fail(OutOfResources(9, 8, 'shared')), 2: lambda: 1 / 0}")
    probe.run(script, expect=1)
    too_big, fatal = probe.candidates()
    assert too_big["status"] == "out_of_resources" and "Required: 9" in too_big["error"]
    assert (fatal["status"], fatal["fatal"], "result" in fatal) == ("failed", True, False)
    assert probe.errors.endswith(fatal["error"] + "\n")
    probe.remember()
    assert probe.run(script) == "1\n", "what killed the job loses even to a failure"


@needs("triton")
def test_triton_is_replayed_only_for_the_same_source_and_key(probe):
    times = "{1: lambda: 1.0, 2: lambda: 2.0}"  # Triton's own failure cannot be compared to these
    probe.run(scalars(times))
    probe.remember(skip=probe.candidates()[:1])
    assert probe.run(scalars(times)) == "2\n" and not probe.candidates()
    for changed in (
        scalars(times, n=9),
        scalars(times).replace("n + 1", "n + 2"),
        scalars(times).replace("n * SCALE", "n + SCALE"),
        scalars(times).replace("constexpr(2)", "constexpr(3)"),
    ):
        assert probe.run(changed) == "1\n" and not probe.of("replayed")


@needs("triton")
def test_triton_s_disk_cache_is_reported_and_never_holds_a_skip(probe, cuda, tmp_path):
    script = """
        import torch, triton, triton.language as tl
        times = iter([[1.0] * 3, [2.0] * 3] * 2)
        configs = [triton.Config({"B": b}) for b in (1, 2)]

        @triton.autotune(configs, ["n"], do_bench=lambda *a, **k: next(times), cache_results=True)
        @triton.jit
        def kernel(n, B: tl.constexpr):
            pass

        kernel.fn.run = lambda *args, **kwargs: None  # compiling the winner would only take time
        for cache in sys.argv[1:]:
            if cache.endswith("traced"):
                sys.modules["_gpumon_probe.doorbell"]._inspected_until_s[os.getpid()] = float("inf")
            os.environ["TRITON_CACHE_DIR"] = cache
            kernel.cache.clear()
            kernel[(1,)](n=8)
            print(kernel.best_config.kwargs["B"])
    """
    assert probe.run(script, tmp_path / "a", tmp_path / "a", tmp_path / "traced") == "1\n" * 3
    assert not list(tmp_path.glob("traced/*/*.json"))
    found = probe.candidates()[:4]
    assert [each["timing"] for each in found] == ["measured"] * 2 + ["cached"] * 2
    assert [each["key"] for each in found[:2]] == [each["key"] for each in found[2:]]
    assert found[0]["key"] and (found[3]["device"], found[3]["shape"]) == ("H100", {"n": 8})
    probe.remember(skip=probe.candidates()[::2])
    assert probe.run(script, tmp_path / "b") == "2\n"
    assert list(tmp_path.glob("a/*/*.json")) and not list(tmp_path.glob("b/*/*.json"))


@needs("tinygrad", "clang")
def test_a_beam_search_with_capped_workers_is_right_and_can_be_replayed(probe):
    probe.control(max_tasks=3)
    assert probe.run(JOBS / "tinygrad_beam.py", BEAM_UOPS_MAX="150") == "result correct\n"
    assert len(probe.of("retired")) >= 2
    workers = {each["from"] for each in probe.of("worker")}
    timed = [each for each in probe.candidates() if each["status"] == "ok"]
    failed = [each for each in probe.candidates() if each["status"] == "failed"]
    assert len(timed) > 2 and all(each["time_ms"] > 0 and each["compile_ms"] for each in timed)
    assert failed and all(each["from"] in workers and "UOPS" in each["error"] for each in failed)
    assert {(each["kernel"], each["device"]) for each in timed} == {("r_8_8_8", "cpu")}

    def compiled():
        return {each["compiling"]["key"] for each in probe.of("task") if each["busy"]}

    before = compiled()
    left_out = {each["key"] for each in failed}
    left_out.add(killer := min(before - left_out))
    probe.remember(skip=timed[:1])
    skip_keys(probe, [killer])
    probe.control()
    assert probe.run(JOBS / "tinygrad_beam.py", BEAM_UOPS_MAX="150") == "result correct\n"
    assert not probe.candidates() and compiled() == before - left_out


@needs("tinygrad", "clang")
def test_tinygrad_s_reasons_for_not_compiling_are_reported_without_workers_too(probe):
    probe.run("""
        os.environ.update(DEV="CPU", BEAM="1", PARALLEL="0", CACHEDB=os.path.abspath("db"))
        import signal
        from tinygrad import Tensor, codegen, helpers
        sys.modules["_gpumon_probe.doorbell"]._inspected_until_s[os.getpid()] = float("inf")
        real = codegen.do_to_program

        def refuse(ast, renderer):
            if ast.arg.applied_opts:
                if ast.arg.applied_opts[0].arg == 2:
                    signal.raise_signal(signal.SIGALRM)
                raise RuntimeError("no such instruction")
            return real(ast, renderer)

        codegen.do_to_program = refuse
        assert (Tensor([1.0] * 8) + 1).tolist() == [2.0] * 8
        tables = helpers.db_connection().execute("select name from sqlite_master").fetchall()
        assert "beam_search" not in str(tables), "a traced search was cached"
    """)
    assert {(each["status"], each["error"]) for each in probe.candidates()} == {
        ("failed", "RuntimeError: no such instruction"),
        ("timeout", "TimeoutException"),
    }


@needs("torch", "g++")
def test_inductor_s_max_autotune_is_reported(probe):
    assert probe.run(JOBS / "inductor_autotune.py") == "result correct\n"
    assert "inductor" not in probe.misfits() and len(probe.candidates()) >= 2
    for each in probe.candidates():
        assert each["key"] and each["shape"]["inputs"].startswith("16x64, ")
        assert f"{each['config']['choice']} {each['time_ms']:.4f} ms" in probe.errors


CHOICES = """
    import json, math, types, torch
    from torch._inductor import autotune_process, ir, select_algorithm
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    import triton

    INPUTS = repr([("cpu", "torch.float32", 4, 8, 8, 1, 0)])
    LAYOUT = ir.FixedLayout(torch.device("cpu"), torch.float32, [4, 8])
    compiled = []

    class Choice(ir.ChoiceCaller):
        def __init__(self, name, outcome):
            super().__init__(name, [], LAYOUT, "BLOCK=64, EVEN=True, ACC='tl.float32'")
            self.outcome = outcome

        def hash_key(self):
            return self.name

        def precompile(self):
            compiled.append(self.name)
            assert self.name != "broken", "syntax"

        def benchmark(self, *args, out):
            if isinstance(self.outcome, Exception):
                raise self.outcome
            return self.outcome

    def tune():
        selector = select_algorithm.AlgorithmSelectorCache()
        outcomes = dict(broken=0.1, fast=1.0, slow=2.0, bad=RuntimeError("invalid argument"))
        choices = [Choice(*each) for each in outcomes.items()]
        select_algorithm.sys = types.SimpleNamespace(  # 3.11.8 and older do not precompile
            version_info=types.SimpleNamespace(major=3, minor=12), stdout=sys.stdout
        )
        selector.make_precompile_fn(choices, "mm", INPUTS)()
        select_algorithm.sys = sys
        tensors = select_algorithm.AutotuneArgs.from_choice_args([], [], *[torch.ones(1)] * 2)
        timings = selector.lookup(
            choices[1:], "mm", INPUTS, lambda some: selector.benchmark_choices(some, tensors)
        )
        print(min(timings, key=timings.get).name, *sorted(compiled), flush=True)

    def tune_pointwise():
        blank = types.SimpleNamespace
        tuner = blank(
            device_props=blank(type="cpu", index=None), fn=blank(src="source"), custom_kernel=False,
            size_hints={"x": 1024}, inductor_meta={"kernel_name": "poi"},
            benchmark_failure_reasons={},
        )
        launcher = type("Launcher", (), dict(n_spills=99, config=triton.Config({"XBLOCK": 64})))
        assert CachingAutotuner.bench(tuner, launcher, torch.ones(3)) == math.inf

    # Each attempt is a fork, so that torch is imported once.
    for attempt, cache in enumerate(["a", "a", "b"]):
        if os.fork() == 0:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(cache)
            tune(), tune_pointwise()
            os._exit(0)
        assert os.wait()[1] == 0
        wait_at(f"attempt{attempt}")
"""


@needs("triton")
@needs_version("torch", "2.10")
def test_inductor_s_failures_cache_and_replay(probe):
    def attempt(number):
        probe.messages = []
        probe.release(f"attempt{number - 1}")
        probe.until(lambda: probe.reached(f"attempt{number}") or job.poll() is not None)
        while probe.read(0):
            pass
        assert job.poll() is None, probe.errors
        return {each["config"].get("choice", each["kernel"]): each for each in probe.candidates()}

    job = probe.start(CHOICES, TORCHINDUCTOR_COMPILE_THREADS="2")
    first = attempt(0)
    assert {name: each["error"] for name, each in first.items()} == {
        "broken": "AssertionError: syntax",
        "fast": None,
        "slow": None,
        "bad": "RuntimeError: invalid argument",
        "poi": "Inductor ruled it out: REGISTER_SPILLING",
    }
    assert first["fast"]["shape"] == {"inputs": "4x8", "dtype": "float32"}
    assert first["fast"]["config"] == {
        "choice": "fast",
        "BLOCK": 64,
        "EVEN": True,
        "ACC": "tl.float32",
    }
    cached = attempt(1)
    assert (cached["slow"]["timing"], cached["slow"]["time_ms"]) == ("cached", 2.0)
    assert "result" in first["bad"] and cached["bad"]["key"] == first["bad"]["key"]

    probe.remember(skip=[cached["fast"], cached["poi"]])
    skip_keys(probe, [first["bad"]["key"]])
    assert list(attempt(2)) == ["broken"]
    probe.release("attempt2")
    assert probe.finish(job).splitlines()[::2] == ["fast bad broken fast slow", "slow broken"]
    assert list(probe.folder.glob("a/cache/*")) and not list(probe.folder.glob("b/cache/*"))


ROUTES = """
    import math, types, torch
    from torch._inductor import autotune_process, config, ir, select_algorithm
    from triton.runtime.errors import OutOfResources

    INPUTS = repr([("cpu", "torch.float32", 4, 8, 8, 1, 0)])
    LAYOUT = ir.FixedLayout(torch.device("cpu"), torch.float32, [4, 8])

    class Request:
        def __init__(self, name):
            self.name = name

        def benchmark(self):
            if self.name.endswith("big"):
                raise OutOfResources(9, 8, "shared memory")
            return 1.0

    class Choice(ir.ChoiceCaller):
        def __init__(self, name):
            super().__init__(name, [], LAYOUT, "")
            self.bmreq = Request(name)

        def hash_key(self):
            return self.name

    def in_subprocess(choice):
        # The real pool and pipe, with this process at both ends.
        pool, child = map(object.__new__, (autotune_process.TuningProcessPool, PROCESS))
        reader, writer = os.pipe()
        child.read_pipe, child.process = open(reader, "rb"), types.SimpleNamespace(pid=0)
        child.put = child.kill = child.close = lambda *args, **options: None
        child.selector = types.SimpleNamespace(select=lambda _: choice.name != "slow")
        with open(writer, "wb") as pipe:
            if choice.name == "big":
                PROCESS.send(OutOfResources(9, 8, "shared memory"), pipe)
        pool.process_queue = types.SimpleNamespace(get=lambda: child, put=lambda _: None)
        return pool.target(choice)

    if __name__ == "__main__":
        PROCESS = autotune_process.TuningProcess
        selector = select_algorithm.AlgorithmSelectorCache()
        choices = [Choice(name) for name in ("slow", "big", "dead")]
        selector.lookup(choices, "mm", INPUTS, lambda some: {c: in_subprocess(c) for c in some})
        selector.lookup([Choice("collective")], "all", INPUTS, lambda some: {some[0]: 3.0})

        if pipeline := getattr(autotune_process, "AsyncAutotuner", None):
            config.pipeline_max_autotune_gemm = True
            choices = [Choice(name) for name in ("piped", "piped_big")]
            selector.make_precompile_fn(choices, "bmm", INPUTS)
            pipeline.start(choices, INPUTS)
            print(*pipeline.get_results(choices, INPUTS).values())
            autotune_process.AutotuneProcessPool.shutdown_instance()
"""


@needs("triton")
@needs_version("torch", "2.10")
def test_choices_that_inductor_times_elsewhere_are_reported_with_their_causes(probe):
    printed = probe.run(ROUTES, TORCHINDUCTOR_CACHE_DIR=str(probe.folder / "cache"))
    found = {each["config"]["choice"]: each for each in probe.candidates()}
    expected = {"slow": "timeout", "big": "out_of_resources", "dead": "crashed", "collective": "ok"}
    if printed:  # this PyTorch can pipeline
        expected |= {"piped": "ok", "piped_big": "out_of_resources"}
        assert printed == "1.0 inf\n" and found["piped"]["key"] and found["piped"]["result"]
    assert {name: each["status"] for name, each in found.items()} == expected
    assert found["collective"]["key"] is None and not probe.misfits()
    assert [each["kind"] for each in probe.of("warning")] == ["untracked_choices"]
