"""Taking a candidate through set-up, checking and timing, a turn on the device at a time."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpumon.spec import Case
from gpumon.worker import failures, peers, seeding, timing
from gpumon.worker.channel import Access, Json
from gpumon.worker.check import Wrong, check
from gpumon.worker.devices import CompileTarget, Cuda, Device
from gpumon.worker.launches import noting_launches
from gpumon.worker.observed import Observed
from gpumon.worker.rehearsal import CrashedAgain, rehearse
from gpumon.worker.resources import require_fit, resources_of
from gpumon.worker.search import Point
from gpumon.worker.sketch import Sketch, sketch_of
from gpumon.worker.stopwatches import Stopwatch, by_timer, gpu_wait, in_order
from gpumon.worker.timing import Timing
from gpumon.worker.triton_hooks import TritonWatch
from gpumon.worker.triton_specs import route_launches, with_config
from gpumon.worker.written import written_output


def _with_reset(case: Case) -> Case:
    """For checking, which times nothing."""
    run, reference = in_order(case.reset, case.run), in_order(case.reset, case.reference)
    return dataclasses.replace(case, run=run, reference=reference)


class Bench:
    def __init__(
        self,
        device: Device,
        request: Callable[[Access], None],
        look: Callable[[], object] = lambda: None,
    ) -> None:
        """``look`` is called while a candidate holds the most that it is known to."""
        self._device, self._look = device, look
        self._request = request if device.timing == "measured" else lambda access: None
        self._triton = TritonWatch(self._off_device)
        self.poisoned = False
        """Set once the GPU's context is unusable. The worker must then be replaced."""
        self.gpu_need_bytes: int | None = None
        """Set when a candidate runs out of GPU memory, to the least that it needs."""

    def measure(
        self,
        point: Point,
        best_ms: float | None,
        method: str | None = None,
        best_sketch: str | None = None,
        crash: Json | None = None,
    ) -> Json:
        """One candidate's outcome. Whatever it raises is a result, not an error.

        ``best_sketch`` is of the output that took ``best_ms``, which may yet be outvoted.
        """
        outcome: Json = {"status": "ok"}
        try:
            with self._rehearsing(point, crash):
                case = self.prepare(point, outcome, with_sketch=True)
            if self._device.timing == "measured":
                best, own = map(Sketch.from_text, (best_sketch, outcome.get("output_sketch")))
                is_rival = best is None or (own is not None and own.matches(best))
                measured = self.time(case, best_ms if is_rival else None, method)
                outcome.update(measured.fields(), cut_short=measured.cut_short)
        except CrashedAgain as error:
            return {"status": "crashed", "error": str(error)}  # the kernels noted are another's
        except BaseException as error:
            outcome.update(self.failure(error), time_ms=None)
        outcome["compile_ms"] = self._triton.compile_ms
        outcome["resources"] = resources_of(self._triton.kernels)
        return outcome

    def prepare(self, point: Point, outcome: Json, with_sketch: bool = False) -> Case:
        """Set a candidate up, call it once, and check it. Adds what it learns to ``outcome``."""
        device = self._device
        self._request("shared")
        with self._triton.watching():
            case = self._set_up(point)
            for count in ("flops", "bytes"):
                outcome[count] = float(getattr(case, count) or 0) or None

            def first_call() -> Any:
                if case.reset:
                    case.reset()
                with noting_launches(case, outcome):
                    began = time.perf_counter()
                    output = case.run()
                    took_ms = (time.perf_counter() - began) * 1000
                if device.timing == "interpreted":  # too slow to repeat, and no measure of speed
                    outcome.update(time_ms=took_ms, repeats=1)
                self._look()
                return output

            if isinstance(device, CompileTarget) or not (case.reference or with_sketch):
                first_call()
            elif case.reference is None:
                output = written_output(_with_reset(case), first_call)
                with contextlib.suppress(RuntimeError, TypeError, ValueError):  # an exotic tensor
                    sketch = sketch_of(*output)
                    outcome["output_sketch"] = sketch and sketch.text()
            elif isinstance(case, Observed):
                expected = case.reference()
                self._triton.kernels.clear()  # the reference's resources are not this config's
                first_call()
                if problem := peers.difference_from(expected, case.output()):
                    raise Wrong(f"It differs from the launch as the job made it: {problem}")
                outcome["checked"] = True
            else:
                check(_with_reset(case), first_call, lambda: _with_reset(self._set_up(point)))
                outcome["checked"] = True
        device.synchronize()
        if isinstance(device, CompileTarget):
            if not self._triton.kernels:
                raise RuntimeError(
                    "--target compiles Triton kernels, and run() launched none with the config"
                )
            for kernel in self._triton.kernels:
                require_fit(kernel, device.target)
        return case

    def cross_check(self, points: list[Point]) -> Json:
        """Of a witness, a suspect and another witness."""
        self._request("shared")
        set_ups = (functools.partial(lambda p: _with_reset(self._set_up(p)), p) for p in points)
        try:
            with self._triton.watching():
                finding = peers.cross_check(*set_ups)
            self._device.synchronize()
        except BaseException as error:
            finding = {"failure": self.failure(error)}
        return {"finalists": [], **finding}

    def time(self, case: Case, best_ms: float | None = None, method: str | None = None) -> Timing:
        self._request("exclusive")
        return timing.measure(self._stopwatch(case, method), best_ms)

    def time_in_turns(self, cases: list[Case], method: str | None) -> list[Timing]:
        self._request("exclusive")
        return timing.measure_in_turns([self._stopwatch(case, method) for case in cases])

    def reference_of(self, case: Case) -> Case | None:
        """The reference, to be timed as ``run`` is. None if the timer ignores its argument."""
        if isinstance(case, Observed):
            return case.shipped
        reference, calls = case.reference, []
        if reference and case.timer:
            self._request("exclusive")
            by_timer(case.timer, in_order(lambda: calls.append(1), reference), case.reset).take(1)
        is_timed = reference and (calls or not case.timer)
        return dataclasses.replace(case, run=reference) if reference and is_timed else None

    def failure(self, error: BaseException) -> Json:
        """The outcome that an exception stands for."""
        self.poisoned |= failures.poisons_context(error)
        try:
            self._device.synchronize()  # a GPU reports late: this candidate's error, not the next's
        except Exception as later:
            self.poisoned = True
            if isinstance(error, Wrong):
                return {"status": "failed", "error": failures.describe(later)}
        if isinstance(self._device, Cuda) and failures.lacks_gpu_memory(error):
            self.gpu_need_bytes = self._device.taken_bytes() + failures.requested_bytes(error)
        if isinstance(error, Wrong):
            return {"status": "wrong", "error": str(error), "checked": True}
        return failures.outcome_of(error)

    def _stopwatch(self, case: Case, method: str | None) -> Stopwatch:
        if case.timer:
            return by_timer(case.timer, case.run, case.reset)
        return self._device.stopwatch(case.run, case.reset, method)

    def _set_up(self, point: Point) -> Case:
        seeding.seed()
        route_launches()
        case = point.kernel.function(dict(point.config), dict(point.shape), self._device.torch_name)
        if not isinstance(case, Case) and not callable(case):
            raise TypeError(
                f"{point.kernel.name} must return a gpumon.Case or a function to time, "
                f"not {type(case).__name__}"
            )
        return with_config(
            case if isinstance(case, Case) else Case(case), point.kernel, point.config
        )

    @contextlib.contextmanager
    def _rehearsing(self, point: Point, crash: Json | None) -> Iterator[None]:
        """A fork cannot use a GPU, so there only the compiles are tried first."""
        if crash and (isinstance(self._device, Cuda) or gpu_wait()):
            self._triton.crash = crash
        elif crash:
            self._request("shared")
            rehearse(lambda: _with_reset(self._set_up(point)).run(), crash)
        try:
            yield
        finally:
            self._triton.crash = None

    @contextlib.contextmanager
    def _off_device(self) -> Iterator[None]:
        if not isinstance(self._device, Cuda):  # a compile takes the CPU that others are timed on
            yield
            return
        self._device.synchronize()
        self._request("none")
        try:
            yield
        finally:
            self._request("shared")
