"""A hook's mistakes never reach the job, and never go unreported."""

import gc
import re
import signal
import weakref

import pytest

from gpumon.findings.words.jobs import HOOKS
from gpumon.probe import SITE_FOLDER
from gpumon.probe.site._gpumon_probe import _HOOKS, values, wrapping


@pytest.fixture
def problems():
    return []


@pytest.fixture
def hook(problems):
    return wrapping.Hook("test", lambda name, version, problem: problems.append(problem))


def before(original, number):
    return {}["shape"]


def after(original, number):
    return original(number).shape


def in_cleanup(original, number):
    try:
        return original(number)
    finally:
        {}["shape"]


def with_other_parameters(original):
    return original()


def passing_too_much(original, number):
    return original(number, early_stop=True)


@pytest.mark.parametrize(
    "stand_in", [before, after, in_cleanup, with_other_parameters, passing_too_much]
)
def test_the_caller_gets_what_one_call_of_the_library_gives(hook, problems, stand_in):
    calls = []

    def invert(number):
        calls.append(number)
        return 1 / number

    assert [hook.around(invert, stand_in)(number) for number in (2, 4)] == [0.5, 0.25]
    assert calls == [2, 4] and len(problems) == 1 and problems[0].startswith("in invert, ")
    hook.is_on = True
    with pytest.raises(ZeroDivisionError) as raised:
        hook.around(invert, stand_in)(0)
    assert calls == [2, 4, 0] and raised.value.__context__ is None


def test_the_library_s_own_errors_and_deliberate_ones_are_no_misfit(hook, problems):
    def refuse(original):
        raise wrapping.Uncacheable

    with pytest.raises(TypeError):
        hook.around(lambda: None + 1, lambda original: original())()
    with pytest.raises(wrapping.Uncacheable):
        hook.around(print, refuse)()
    assert hook.is_on and not problems


def test_an_error_from_the_job_s_signal_handler_passes_through(hook, problems):
    def time_out(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            hook.around(print, lambda original: signal.raise_signal(signal.SIGUSR1))()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert hook.is_on and not problems


def test_an_error_does_not_keep_the_job_s_arguments_alive(hook):
    tensor = type("Tensor", (), {})()
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        try:
            hook.around(lambda each: 1 / 0, lambda original, each: original(each))(tensor)
        except ZeroDivisionError:
            del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_a_hook_that_is_half_placed_does_nothing(hook, problems):
    class Tuner:
        @classmethod
        def pick(cls, choice):
            return choice

    def place(module):
        hook.wrap(Tuner, "pick", lambda *_: "hooked", "cls", "choice")
        assert Tuner.pick(1) == "hooked"
        hook.wrap(Tuner, "pick", print, "cls", "config")

    hook.place(place, re)
    assert Tuner.pick(1) == 1 and problems == ["pick takes other arguments"]


def test_a_wrapper_that_passes_its_arguments_on_fits():
    owner = type("Tuner", (), {"run": lambda *args, **options: None})
    assert wrapping.find(owner, "run", "self", "config") is owner.run


def test_every_hook_has_words_for_what_is_lost():
    sources = "".join(file.read_text() for file in SITE_FOLDER.parents[1].rglob("*.py"))
    named = re.findall(r'\bhook\("(\w+)"', sources)
    assert {*named, *(name for _, name, _ in _HOOKS)} == set(HOOKS)


@pytest.mark.parametrize(
    "words",
    [
        "Wait timeout: 30000 ms! (the signal is not set to 9, but 8)",
        "Device hang detected",
        "AMD:1 hang detected",
        "Device is in error state",
        "Device fault detected",
        "MMU fault: 0x7F00 | NotPresent=1",
        "HW fault: reset_type=0",
        "SM 12 fault: esr=4 warp_esr=0xd warp_pc=0x20",
        "CUDA Error 700, an illegal memory access was encountered",
        "CUDA Error 702, the launch timed out and was terminated",
        "HIP Error 719, unspecified launch failure",
        "module load failed with status code 700: CUDA_ERROR_ILLEGAL_ADDRESS",
        "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)",
        "Ignored (for causing prior/excessive GPU errors) (00000004:kIOGPUCommandBuffer)",
        "OpenCL Error -36: CL_INVALID_COMMAND_QUEUE",
        "[WGPUQueueWorkDoneStatus_DeviceLost]",
    ],
)
def test_a_lost_device_is_known_in_each_driver_s_words(words):
    silent = RuntimeError("")
    silent.__context__ = RuntimeError(words)
    assert values.poisons_context(silent.__context__) and values.poisons_context(silent)


@pytest.mark.parametrize(
    "words",
    [
        "Too many resources requested for launch",
        "CUDA Error 1, invalid argument",
        "OpenCL Error -54: CL_INVALID_WORK_GROUP_SIZE",
        "the default is detected",
    ],
)
def test_a_refused_launch_is_no_lost_device(words):
    assert not values.poisons_context(RuntimeError(words))


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("ValueError: no such type\n", "ValueError: no such type"),
        ("RuntimeError: ptxas failed\nline 1\nline 2\n", "RuntimeError: ptxas failed"),
        (
            "CompilationError: at 3:4:\n    x = tl.dot(a, b)\n    ^\nshapes differ\n",
            "CompilationError: at 3:4: shapes differ",
        ),
    ],
)
def test_an_error_in_inductor_s_compile_pool_begins_with_its_cause(end, cause):
    frames = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n    ^^^\n'
    details = f"{frames}KeyError: 1\n\nDuring handling of the above exception:\n\n{frames}{end}"
    error = type("SubprocException", (Exception,), {})(f"An exception occurred:\n\n{details}")
    assert values.describe(error).partition("\n")[0] == cause
