"""The full chaos run."""

from dataclasses import asdict

from chaos import run_chaos


def run(folder):
    after = run_chaos(folder, candidates=2000, worker_kills=200, backend_kills=10, seed=7)
    for name, value in asdict(after).items():
        yield f"{name.replace('_', ' ')}: {round(value, 2) if isinstance(value, float) else value}"
