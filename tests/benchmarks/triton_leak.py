"""Triton's real leak, as gpumon calls it and as the worker's RSS gives it."""

from support import MIB, Run, gpumon

from gpumon.protocol.events import Trial

TRIALS = 700


def run(folder):
    options = ["--target", "cuda:90", "--trials", TRIALS, "--workers", 1]
    gpumon("tune", "matmul", *options, "--out", folder / "run", timeout=1500)
    run = Run(folder / "run")
    sizes = [trial.rss_bytes for trial in run.events(Trial)]
    configs = {str(trial.candidate.config) for trial in run.events(Trial)}  # shapes share a compile
    grown_mib = (sizes[-1] - sizes[0]) / MIB
    yield f"{len(sizes):,} trials: {grown_mib / (len(sizes) - 1):.3f} MiB each"
    yield f"{len(configs):,} configs: {grown_mib / (len(configs) - 1):.3f} MiB each"
    for finding in run.report()["findings"]:
        yield (
            f"{finding['kind']} of {finding['series']}, from {finding['first_alert_s']:.0f} s of "
            f"{run.state.time_s:.0f}, active {finding['active']}: "
            f"{(finding['bytes_per_trial'] or 0) / MIB:.3f} MiB a trial"
        )
