"""Triton's real leak, as gpumon calls it and as a plain fit to the worker's RSS gives it."""

import statistics

from support import MIB, Run, gpumon

COMPILES = 700


def run(folder):
    options = ["--target", "cuda:90", "--trials", COMPILES, "--workers", 1]
    gpumon("tune", "matmul", *options, "--out", folder / "run", timeout=1500)
    run = Run(folder / "run")
    sizes = [trial.rss_bytes for trial in run.state.trials]
    later = sizes[len(sizes) // 4 :]
    fitted = statistics.linear_regression(range(len(later)), later).slope
    mean = (sizes[-1] - sizes[0]) / (len(sizes) - 1)
    yield f"over all {len(sizes):,} compiles: {mean / MIB:.3f} MiB each"
    yield f"a line through the last {len(later):,}: {fitted / MIB:.3f} MiB each"
    for finding in run.report()["findings"]:
        yield (
            f"{finding['kind']} of {finding['series']}, from {finding['first_alert_s']:.0f} s of "
            f"{run.state.time_s:.0f}, active {finding['active']}: "
            f"{(finding['bytes_per_trial'] or 0) / MIB:.3f} MiB a trial"
        )
