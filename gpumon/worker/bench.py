"""Taking a candidate through set-up, checking and timing, a turn on the device at a time."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpumon.spec import Case
from gpumon.worker import timing
from gpumon.worker.channel import Access, Json
from gpumon.worker.check import Wrong, check
from gpumon.worker.devices import CompileTarget, Device
from gpumon.worker.failures import describe, outcome_of, poisons_context
from gpumon.worker.resources import require_fit, resources_of
from gpumon.worker.search import Point
from gpumon.worker.triton_hooks import TritonWatch


class Bench:
    def __init__(self, device: Device, request: Callable[[Access], None]) -> None:
        self._device = device
        self._request = request if device.timing == "measured" else lambda access: None
        self._triton = TritonWatch(self._off_device)
        self.poisoned = False
        """Set once the GPU's context is unusable. The worker must then be replaced."""

    def measure(self, point: Point, best_ms: float | None) -> Json:
        """One candidate's outcome. Whatever it raises is a result, not an error."""
        outcome: Json = {"status": "ok"}
        try:
            self._request("shared")
            case = self._prepare(point, outcome)
            if self._device.timing == "measured":
                self._request("exclusive")
                measured = timing.measure(case.run, self._device.stopwatch, best_ms)
                outcome.update(measured.fields(), cut_short=measured.cut_short)
        except BaseException as error:
            outcome.update(self._failure(error), time_ms=None)
        outcome["compile_ms"] = self._triton.compile_ms
        outcome["resources"] = resources_of(self._triton.kernels)
        return outcome

    def retime(self, points: dict[int, Point]) -> Json:
        """Check the finalists again, then time them and the reference in turns."""
        cases: dict[int, Case] = {}
        rejected: list[Json] = []
        self._request("shared")
        for candidate_id, point in points.items():
            try:
                cases[candidate_id] = self._prepare(point, {})
            except BaseException as error:
                # Other errors may come of holding several finalists at once, or of a poisoned GPU.
                failure = self._failure(error)
                if failure["status"] == "wrong":
                    rejected.append({"id": candidate_id, "error": failure["error"]})
                else:
                    return {"finalists": rejected, "error": failure["error"]}
        runs = [case.run for case in cases.values()]
        references = [case.reference for case in cases.values() if case.reference][:1]
        self._request("exclusive")
        try:
            timings = timing.measure_in_turns(runs + references, self._device.stopwatch)
        except BaseException as error:
            return {"finalists": rejected, "error": self._failure(error)["error"]}
        finalists = [
            {"id": key, **each.fields()} for key, each in zip(cases, timings, strict=False)
        ]
        reference_ms = timings[-1].median_ms if references else None
        return {"finalists": finalists + rejected, "reference_ms": reference_ms}

    def _prepare(self, point: Point, outcome: Json) -> Case:
        """Set a candidate up, call it once, and check it. Adds what it learns to ``outcome``."""
        device = self._device
        with self._triton.watching():
            case = point.kernel.function(dict(point.config), dict(point.shape), device.torch_name)
            if not isinstance(case, Case):
                if not callable(case):
                    raise TypeError(
                        f"{point.kernel.name} must return a gpumon.Case or a function to time, "
                        f"not {type(case).__name__}"
                    )
                case = Case(case)
            for count in ("flops", "bytes"):
                outcome[count] = float(getattr(case, count) or 0) or None

            def first_call() -> Any:
                began = time.perf_counter()
                output = case.run()
                if device.timing == "interpreted":  # too slow to repeat, and no measure of speed
                    outcome.update(time_ms=(time.perf_counter() - began) * 1000, repeats=1)
                return output

            if case.reference is None or isinstance(device, CompileTarget):
                first_call()
            else:
                check(case, first_call)
                outcome["checked"] = True
        device.synchronize()
        if isinstance(device, CompileTarget):
            if not self._triton.kernels:
                raise RuntimeError("--target compiles Triton kernels, and run() launched none")
            for kernel in self._triton.kernels:
                require_fit(kernel, device.target)
        return case

    def _failure(self, error: BaseException) -> Json:
        self.poisoned |= poisons_context(error)
        try:
            self._device.synchronize()  # a GPU reports late: this candidate's error, not the next's
        except Exception as later:
            self.poisoned = True
            if isinstance(error, Wrong):
                return {"status": "failed", "error": describe(later)}
        if isinstance(error, Wrong):
            return {"status": "wrong", "error": str(error), "checked": True}
        return outcome_of(error)

    @contextlib.contextmanager
    def _off_device(self) -> Iterator[None]:
        self._device.synchronize()
        self._request("none")
        try:
            yield
        finally:
            self._request("shared")
