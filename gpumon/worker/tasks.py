"""Doing what the backend asks of a worker that has loaded its spec."""

import contextlib
import sys

from gpumon.worker.bench import Bench
from gpumon.worker.captured import search_of
from gpumon.worker.channel import Access, Channel, Json
from gpumon.worker.devices import Cuda, Device
from gpumon.worker.finals import Contender, Final
from gpumon.worker.loader import Spec
from gpumon.worker.memory import MemoryWatch, count_ooms
from gpumon.worker.search import Point
from gpumon.worker.tracing import Tracing


class Tasks:
    def __init__(self, channel: Channel, load: Json, spec: Spec, device: Device) -> None:
        self._channel, self._spec, self._device = channel, spec, device
        self._known = load.get("known", [])
        self._search = search_of(spec, load["seed"])
        self._memory = MemoryWatch(
            lambda each: channel.send("allocators", devices=each), load["interval_s"]
        )
        self._tracing = Tracing()
        self._bench = Bench(device, self._request, self._memory.look)

    def serve(self, name: str) -> None:
        channel, spec, device, search = self._channel, self._spec, self._device, self._search
        self._rest()
        identity = spec.identity.at_start(spec.imports, self._known)
        channel.send(
            "ready",
            spec=name,
            kernels=[kernel.name for kernel in spec.kernels],
            identity={**identity, "the search space": search.fingerprint()},
            code=spec.code,
            device=device.kind,
            device_name=device.name(),
            timing=device.timing,
        )
        while True:
            task = channel.receive()
            if task["type"] in ("count", "list") and device.kind == "cpu":
                channel.request("shared")
            if task["type"] == "count":
                total, exact = search.count()
                channel.send("counted", total=total, exact=exact)
            elif task["type"] == "list" and task.get("near"):
                channel.send("listed", candidates=search.near(task["near"], task["count"]))
            elif task["type"] == "list":
                candidates, position = search.batch(
                    task["position"], task["count"], task.get("skip", ())
                )
                channel.send("listed", candidates=candidates, position=position, end=search.end)
            else:
                self._run(task)

    def _run(self, task: Json) -> None:
        bench, device, ooms = self._bench, self._device, count_ooms()
        bench.gpu_need_bytes = None
        if isinstance(device, Cuda):
            device.limit(task.get("gpu_limit_bytes"))
        is_trial = task["type"] == "measure"
        with self._tracing.under(task.get("trace_folder")):
            answer = self._measure(task) if is_trial else self._compare(task)
        if isinstance(device, Cuda) and count_ooms() > ooms:  # it may have caught that, and made do
            bench.gpu_need_bytes = bench.gpu_need_bytes or 0
        _flush_output()
        self._channel.send(
            "measured" if is_trial else "compared",
            **answer,
            loaded=self._spec.identity.news(),
            poisoned=bench.poisoned,
            spoiled=device.is_spoiled,
            gpu_need_bytes=bench.gpu_need_bytes,
        )

    def _measure(self, task: Json) -> Json:
        self._memory.begin()
        point = self._point(task["candidate"])
        outcome = self._bench.measure(
            point, task["best_ms"], task.get("method"), task.get("best_sketch"), task.get("crash")
        )
        self._rest()
        return {"outcome": {**outcome, "footprint": self._memory.end()}}

    def _compare(self, task: Json) -> Json:
        def announce(finalist: int | None, turns: list[Json]) -> None:
            if finalist is not None:
                self._rest()
            self._channel.send("running", finalist=finalist, turns=turns)

        if task.get("is_cross_check"):
            result = self._bench.cross_check([self._point(each) for each in task["candidates"]])
        else:
            pairs = zip(task["candidates"], task["first_ms"], strict=True)
            contenders = [Contender(each["id"], self._point(each), ms) for each, ms in pairs]
            method, turns = task.get("method"), task.get("turns", [])
            result = Final(self._bench, contenders, method, turns, announce).run(task["apart"])
        self._rest()
        return result

    def _point(self, candidate: Json) -> Point:
        found = self._search.point(candidate["id"])
        assert found is not None
        return found

    def _request(self, access: Access) -> None:
        self._memory.look()  # others' use of the GPU is what is left when workers' is taken off
        self._channel.request(access)

    def _rest(self) -> None:
        """Free what can be freed on the GPU, and have it measured while nobody else uses it."""
        if isinstance(self._device, Cuda) and not self._bench.poisoned:
            if self._channel.access != "exclusive":
                self._request("exclusive")
            try:
                figures = self._device.release()
            except Exception:
                self._bench.poisoned = True
            else:
                self._memory.look()
                self._channel.rest(**figures)
        self._memory.look()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # a candidate may have closed or replaced it
            stream.flush()
