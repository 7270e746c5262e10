"""Triton's autotuner: each config that it times, and those that it finds in its disk cache."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from . import channel, cuda, doorbell, replay, triton_source, values, wrapping
from .candidate import RunningCandidate, label
from .launches import LaunchNotes
from .values import Json
from .wrapping import Function

_MAX_KEPT = 256


class Worst(list[float]):
    """Triton's failure, made to lose also against a ``do_bench`` that returns no list."""

    def __lt__(self, other: object) -> bool:
        return False

    def __gt__(self, other: object) -> bool:
        return True


class KeyTuning:
    """What is the same for all the configs that are timed for one shape, on one device."""

    def __init__(self, about: Json, digest: str | None, notes: LaunchNotes) -> None:
        self.about, self.digest, self.notes = about, digest, notes
        shared = {name: value for name, value in about.items() if name not in ("key", "config")}
        self._members = channel.spell(shared)[1:-1]

    def describe(self, config: Any) -> tuple[str | None, str]:
        """Its key for replay, and the members of its label."""
        settings, pre_hook = config.all_kwargs(), getattr(config.pre_hook, "__qualname__", "")
        numbers = settings.values()
        if set(map(type, numbers)) == {int} and max(map(abs, numbers)) < 1 << 63:
            spelled = channel.spell(settings)
            exact: str | None = spelled
        else:
            exact, spelled = _spell(settings, ""), channel.spell(values.flat(settings))
        key = replay.digest(self.digest, exact, pre_hook)
        quoted = f'"{key}"' if key else "null"
        launch = channel.spell(self.notes.of(config.kwargs, config.pre_hook))
        return key, f'"key":{quoted},"config":{spelled},"launches":[{launch}],{self._members}'


class _Kernel:
    """What is the same for all of one autotuner's candidates."""

    def __init__(self, kernel: Any) -> None:
        function = kernel
        self.is_interpreted, own_key = False, ""
        while hasattr(function, "fn"):
            self.is_interpreted |= type(function).__name__ == "InterpretedFunction"
            if hasattr(type(function), "cache_key"):
                own_key = function.cache_key
            function = function.fn
        self.name: str = function.__name__
        self.timing = "interpreted" if self.is_interpreted else "measured"
        self.skips = 0
        self.digest = None
        self.tunings: dict[object, KeyTuning] = {}
        with contextlib.suppress(ValueError):  # an empty cell of a closure; it can be reported
            source = triton_source.spell_kernel(kernel)
            self.digest = replay.digest("triton", wrapping.version_of("triton"), own_key, source)


_kernels: weakref.WeakKeyDictionary[Any, _Kernel] = weakref.WeakKeyDictionary()


def hook(triton: Any) -> None:
    tuner: Any = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
    wrap = wrapping.hook("triton").wrap
    wrap(tuner, "_bench", time_config, "self", "config")
    wrapping.require_use(tuner, "_bench")
    if "cache_results" in tuner.__init__.__code__.co_varnames:  # from Triton 3.4
        wrap(tuner, "check_disk_cache", _guard_cache, "self", "tuning_key", "configs", "bench_fn")


def _device() -> tuple[str, str | None]:
    """Its name, and what identifies it for replay."""
    try:
        driver = sys.modules["triton"].runtime.driver.active
        name = cuda.device_name(driver.get_current_device())
    except Exception as error:
        why = values.describe(error).partition("\n")[0]
        channel.warn("no_device", f"Triton's device is unknown ({why}), so nothing is replayed.")
        return "unknown", None
    return name, name


def _kernel_of(tuner: Any) -> _Kernel:
    """``tuner`` may also be a kernel that has none."""
    if tuner not in _kernels:
        _kernels[tuner] = _Kernel(tuner.fn if hasattr(tuner, "configs") else tuner)
    return _kernels[tuner]


def is_interpreted(tuner: Any) -> bool:
    return _kernel_of(tuner).is_interpreted


def tuning_of(tuner: Any, given: Json, names: Sequence[str] | None = None) -> KeyTuning:
    """By the arguments with these names, or the key under which the tuner files its winner."""
    kernel = _kernel_of(tuner)
    if names is None:  # Triton 3.1 has only their places
        places = getattr(tuner, "key_idx", None)
        names = tuner.keys if places is None else [tuner.arg_names[index] for index in places]
    key = {name: given[name] for name in names if name in given}
    arguments: Iterator[Any] = map(given.get, tuner.arg_names)
    types = [each.dtype for each in arguments if hasattr(each, "dtype")]
    device, device_key = ("cpu", "interpreter") if kernel.is_interpreted else _device()
    filed_under = (device, *key.items(), *types)
    if known := kernel.tunings.get(filed_under):
        return known
    dtypes = [str(each) for each in types]
    shape, spelled = values.flat(key), _spell(key, dtypes)
    if dtypes:
        short = [dtype.rpartition(".")[2] for dtype in dtypes]
        shape.setdefault("dtype", short[0] if len(set(short)) == 1 else ",".join(short))
    about = label("triton", None, kernel.name, shape, {}, device)
    tuning = KeyTuning(about, replay.digest(kernel.digest, spelled, device_key), LaunchNotes(tuner))
    if spelled:  # else it may hold one of the job's tensors
        if len(kernel.tunings) >= _MAX_KEPT:
            kernel.tunings.clear()
        kernel.tunings[filed_under] = tuning
    return tuning


def _spell(named: Json, more: object) -> str | None:
    spelled = {name: triton_source.spell(value) for name, value in named.items()}
    return None if None in spelled.values() else repr((spelled, more))


def _describe(tuner: Any, config: Any, kwargs: Json) -> tuple[_Kernel, str | None, str]:
    return _kernel_of(tuner), *tuning_of(tuner, {**tuner.nargs, **kwargs}).describe(config)


def _report(candidate: RunningCandidate, timing: Any, error: BaseException | None) -> None:
    times = timing if isinstance(timing, (list, tuple)) else [timing]
    time_ms = values.duration(times[0])
    if time_ms is None:
        candidate.failed(error or "Triton gave it no time", timing)
    else:
        spread_ms = values.finite(abs(times[2] - times[1])) if len(times) == 3 else None
        candidate.timed(time_ms, timing, spread_ms)


def _listen(tuner: Any, errors: list[BaseException]) -> Any:
    """``_bench`` turns some exceptions into ``inf``. Returns the ``do_bench`` to put back."""
    try:
        do_bench = tuner.do_bench
    except Exception:  # Triton 3.1 has none, and with no GPU _bench is about to say so
        return None

    def listening(*args: Any, **kwargs: Any) -> Any:
        try:
            return do_bench(*args, **kwargs)
        except Exception as error:
            errors.append(error)
            raise

    vars(tuner)["do_bench"] = listening
    return do_bench


def time_config(bench: Function, self: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
    kernel, key, about = _describe(self, config, kwargs)
    answer = replay.answer(key)
    if answer is replay.SKIP:
        kernel.skips += 1
        return Worst([math.inf] * 3)
    if answer is not None:
        return answer
    errors: list[BaseException] = []
    do_bench = _listen(self, errors)
    candidate = RunningCandidate(about, kernel.timing)
    try:
        timing = bench(self, *args, config=config, **kwargs)
    except BaseException as error:
        candidate.raised(error)
        raise
    else:
        _report(candidate, timing, errors[-1] if errors else None)
        return timing
    finally:
        errors.clear()  # a traceback holds the job's tensors
        if do_bench is not None:
            vars(self)["do_bench"] = do_bench


def _count_skips(tuner: Any) -> int:
    return _kernels[tuner].skips if tuner in _kernels else 0


def _report_cached(tuner: Any, kwargs: Json) -> None:
    for config, timing in tuner.configs_timings.items():
        _, _, about = _describe(tuner, config, kwargs)
        _report(RunningCandidate(about, "cached", is_over=True), timing, None)


def _guard_cache(
    check: Function,
    self: Any,
    tuning_key: Any,
    configs: Any,
    bench_fn: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    was_timed = False

    def bench_all() -> None:
        nonlocal was_timed
        was_timed, skips, began_s = True, _count_skips(self), time.monotonic()
        bench_fn()
        if _count_skips(self) > skips or doorbell.was_inspected_since(began_s):
            raise wrapping.Uncacheable

    try:
        was_cached = check(self, tuning_key, configs, bench_all, *args, **kwargs)
    except wrapping.Uncacheable:
        return False
    if not was_timed:
        _report_cached(self, _keyword_arguments(bench_fn))
    return was_cached


def _keyword_arguments(bench_fn: Any) -> Json:
    """Those of the launch, which only the closure knows."""
    place = bench_fn.__code__.co_freevars.index("kwargs")
    return dict(bench_fn.__closure__[place].cell_contents)
