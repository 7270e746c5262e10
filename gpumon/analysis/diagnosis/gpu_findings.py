"""What is wrong on each GPU: a leak, blocks that are never released, fragments, or slow clocks."""

from dataclasses import dataclass, field

from gpumon import metrics
from gpumon.analysis.diagnosis.advice import fitting_cap, forecast_in_words, rate_in_words
from gpumon.analysis.diagnosis.lives import Lives
from gpumon.analysis.diagnosis.verdicts import Verdicts
from gpumon.analysis.leaks import Leak
from gpumon.analysis.present import Figures, Present
from gpumon.protocol import Event, Found, ProcessEnded, Trial
from gpumon.records import Evidence, Forecast, Remedy
from gpumon.units import MIB, format_size

_FRAGMENTED, _MENDED, _FRAGMENTED_IF_RETRYING = 0.3, 0.15, 0.1
_MIN_FRAGMENTS_BYTES = 256 * MIB
_FRAGMENTED_FOR_S = 5.0
_THROTTLE_LINGERS_S = 3.0
_EXPLAINED = 0.5


@dataclass
class _Record:
    """What has happened on one GPU."""

    lives: Lives = field(default_factory=Lives)
    held_bytes: dict[str, int] = field(default_factory=dict)
    """By worker: the live tensors that its trials have left behind."""
    peak_bytes: int = 0
    trials: int = 0
    first_trial_s: float = 0.0
    throttled_trials: int = 0
    throttled_s: float | None = None
    throttle: int = 0
    fragmented_since_s: float | None = None


class GpuFindings:
    def __init__(self, present: Present, verdicts: Verdicts) -> None:
        self._present, self._verdicts = present, verdicts
        self._records: dict[str, _Record] = {}
        self._used: set[str] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, Trial) and event.gpu:
            record = self._records.setdefault(event.gpu, _Record(first_trial_s=event.time_s))
            record.trials += 1
            record.throttled_trials += bool(event.throttled)
            footprint = event.outcome.footprint
            if footprint and footprint.gpu_left_bytes is not None:
                held_bytes = record.held_bytes.get(event.source, 0) + footprint.gpu_left_bytes
                record.held_bytes[event.source] = held_bytes
                record.lives.add(event.source, event.time_s, held_bytes)
                record.peak_bytes = max(record.peak_bytes, footprint.gpu_peak_bytes or 0)
        elif isinstance(event, ProcessEnded):
            for record in self._records.values():
                record.lives.end(event.source)
                record.held_bytes.pop(event.source, None)

    def findings(self) -> list[Found]:
        present = self._present
        if present.plan is None:  # it is not yet known which GPUs are the job's
            return []
        allocators, in_use = present.allocators(), self._used
        in_use |= present.gpus_in_use()
        in_use |= {
            gpu.parent for uuid, gpu in present.gpus.items() if uuid in in_use and gpu.parent
        }
        found: list[Found | None] = []
        for uuid in {**present.gpus, **allocators}:
            gpu, figures = present.gpus.get(uuid), present.gpu_figures.get(uuid, {})
            # A job need not hear of a GPU that is known not to be its own.
            is_foreign = in_use or figures.get(metrics.GPU_OTHERS) or (gpu and gpu.visible is False)
            if uuid in in_use or not is_foreign:
                record = self._records.setdefault(uuid, _Record(first_trial_s=present.time_s))
                allocator = allocators.get(uuid, {})
                found += (
                    self._leak(uuid, record, figures, allocator),
                    self._gap(uuid, allocator),
                    self._fragmentation(uuid, record, allocator),
                    self._throttled(uuid, record, figures),
                )
        return list(filter(None, found))

    def _leak(self, uuid: str, record: _Record, figures: Figures, pool: Figures) -> Found | None:
        def leak_of(metric: str, known: Figures) -> Leak | None:
            return self._verdicts.leak(metric, uuid) if known.get(metric) is not None else None

        present, label = self._present, self._present.gpu_label(uuid)
        used, job = leak_of(metrics.GPU_USED, figures), leak_of(metrics.GPU_JOB, figures)
        tensors, reserved = leak_of(metrics.ALLOCATED, pool), leak_of(metrics.RESERVED, pool)
        span_s = present.time_s - record.first_trial_s
        pace = record.trials / span_s if record.trials > 2 and span_s > 0 else None
        leak = job or tensors or reserved or used
        if leak is None:
            return self._pooled_leak(uuid, record, pace)
        waiting = self._verdicts.leak(metrics.WAITING, uuid)
        if waiting and waiting.bytes_per_s >= _EXPLAINED * leak.bytes_per_s and not tensors:
            return None  # the allocator's gap is the finding that names this cause
        rate = leak.bytes_per_s
        is_ours = leak is not used
        per_trial = rate / pace if pace and is_ours else None
        if not is_ours and figures.get(metrics.GPU_JOB) is not None:
            where = "It is not listed under this job, so restarting its workers may not help."
        elif tensors and tensors.bytes_per_s >= _EXPLAINED * rate:
            where = "Live tensors grow: look for a list or a cache that keeps them."
        elif reserved and reserved.bytes_per_s >= _EXPLAINED * rate:
            where = "PyTorch's cache grows, not its tensors: torch.cuda.empty_cache() may help."
        elif pool:
            where = "It is outside PyTorch's allocator, as compiled kernels and libraries are."
        else:
            where = "" if is_ours else "The driver does not say whose it is."
        who = f"The job's memory on {label}" if is_ours else f"{label}'s memory"
        forecast = self._forecast(uuid, leak, figures)
        advice, remedy = self._remedy(uuid, record, figures) if is_ours else ("", None)
        evidence: Evidence = {"since_s": leak.since_s, "gpu": uuid, **_sizes(figures, pool)}
        return Found(
            present.time_s,
            "leak",
            label,
            f"{who} leaks {rate_in_words(rate, per_trial)}.{forecast_in_words(forecast, label)}",
            f"{where} {advice}".strip(),
            evidence=evidence,
            bytes_per_s=rate,
            bytes_per_trial=per_trial,
            forecast=forecast,
            remedy=remedy,
        )

    def _pooled_leak(self, uuid: str, record: _Record, pace: float | None) -> Found | None:
        pooled, label = record.lives.pooled(), self._present.gpu_label(uuid)
        if pooled is None or pace is None:
            return None
        rate = rate_in_words(pooled.bytes_per_trial * pace, pooled.bytes_per_trial)
        return Found(
            self._present.time_s,
            "leak",
            label,
            f"Workers leak {rate} of live tensors on {label}.",
            "Each restart frees it. Look for a list or a cache that keeps them.",
            evidence={"gpu": uuid, "workers_compared": pooled.lives},
            bytes_per_s=pooled.bytes_per_trial * pace,
            bytes_per_trial=pooled.bytes_per_trial,
        )

    def _forecast(self, uuid: str, leak: Leak, figures: Figures) -> Forecast | None:
        gpu, used_bytes = self._present.gpus.get(uuid), figures.get(metrics.GPU_USED)
        if gpu is None or not gpu.total_bytes or used_bytes is None:
            return None
        leak = self._verdicts.leak(metrics.GPU_USED, uuid) or leak  # whoever's it is, it fills
        rates = (leak.bytes_per_s, leak.low_bytes_per_s, leak.high_bytes_per_s)
        return Forecast(max(used_bytes, leak.peak_bytes), *rates, gpu.total_bytes, uuid)

    def _remedy(self, uuid: str, record: _Record, figures: Figures) -> tuple[str, Remedy]:
        present, gpu = self._present, self._present.gpus.get(uuid)
        workers = [each for each in present.workers.values() if each.gpu == uuid]
        used, job = figures.get(metrics.GPU_USED) or 0, figures.get(metrics.GPU_JOB)
        fit = None
        if gpu and gpu.total_bytes and workers and not present.limits.max_gpu_memory:
            others = 0 if job is None else max(0, used - job)
            fit = fitting_cap(gpu.total_bytes, others, 1024 * MIB, record.peak_bytes, len(workers))
        if fit is None or fit[0] < len(workers):
            return "A restart frees it.", Remedy(restart=True)
        advice = f"A restart frees it. A cap of {format_size(fit[1])} a worker fits this GPU."
        return advice, Remedy(restart=True, max_gpu_bytes=fit[1])

    def _gap(self, uuid: str, pool: Figures) -> Found | None:
        leak = self._verdicts.leak(metrics.WAITING, uuid) if pool else None
        if leak is None:
            return None
        label, figures = self._present.gpu_label(uuid), self._present.gpu_figures.get(uuid, {})
        waiting_bytes = (pool[metrics.ACTIVE] or 0) - (pool[metrics.ALLOCATED] or 0)
        used = self._verdicts.leak(metrics.GPU_USED, uuid) or leak
        is_the_cause = leak.bytes_per_s >= _EXPLAINED * used.bytes_per_s
        forecast = self._forecast(uuid, leak, figures) if is_the_cause else None
        return Found(
            self._present.time_s,
            "allocator_gap",
            label,
            f"On {label}, freed blocks that wait for another stream hold "
            f"{format_size(waiting_bytes)}, and grow by {rate_in_words(leak.bytes_per_s, None)}."
            + forecast_in_words(forecast, label),
            "They were used with record_stream(). Synchronise that stream and call "
            "torch.cuda.empty_cache(), or restart the workers.",
            evidence={"since_s": leak.since_s, "gpu": uuid, **_sizes(figures, pool)},
            bytes_per_s=leak.bytes_per_s,
            forecast=forecast,
            remedy=Remedy(restart=True),
        )

    def _fragmentation(self, uuid: str, record: _Record, pool: Figures) -> Found | None:
        split, reserved = pool.get(metrics.INACTIVE_SPLIT) or 0, pool.get(metrics.RESERVED) or 0
        retries, now_s = int(pool.get(metrics.RETRIES) or 0), self._present.time_s
        share = _FRAGMENTED if record.fragmented_since_s is None else _MENDED
        share = _FRAGMENTED_IF_RETRYING if retries else share
        if split < max(_MIN_FRAGMENTS_BYTES, share * reserved):
            record.fragmented_since_s = None
            return None
        if record.fragmented_since_s is None:
            record.fragmented_since_s = now_s
        if now_s - record.fragmented_since_s < _FRAGMENTED_FOR_S and not retries:
            return None
        label = self._present.gpu_label(uuid)
        retried = f" {retries:,} allocation(s) had to be retried." if retries else ""
        return Found(
            now_s,
            "fragmentation",
            label,
            f"On {label}, {format_size(split)} of the {format_size(reserved)} that PyTorch "
            f"reserves is in fragments that it cannot return.{retried}",
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or restart the workers.",
            evidence={"gpu": uuid, **pool},
            remedy=Remedy(restart=True),
        )

    def _throttled(self, uuid: str, record: _Record, figures: Figures) -> Found | None:
        now_s = self._present.time_s
        if bits := int(figures.get(metrics.GPU_THROTTLE) or 0):
            record.throttled_s, record.throttle = now_s, bits
        if record.throttled_s is None or now_s - record.throttled_s > _THROTTLE_LINGERS_S:
            return None
        label, count = self._present.gpu_label(uuid), record.throttled_trials
        flagged = f" {count:,} trial(s) were timed under it, and are flagged." if count else ""
        health = (metrics.GPU_TEMPERATURE, metrics.GPU_POWER, metrics.GPU_CLOCK)
        return Found(
            now_s,
            "throttled",
            label,
            f"{label} is slowed by: {metrics.throttle_reasons(record.throttle)}.{flagged}",
            "Times taken now may be too slow. Lock its clocks lower, or cool it, to compare them.",
            evidence={"gpu": uuid, "trials": count, **{name: figures.get(name) for name in health}},
        )


def _sizes(figures: Figures, pool: Figures) -> Evidence:
    names = (metrics.GPU_USED, metrics.GPU_JOB, metrics.ALLOCATED, metrics.ACTIVE, metrics.RESERVED)
    known = {**figures, **pool}
    return {name: known[name] for name in names if known.get(name) is not None}
