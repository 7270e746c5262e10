"""A Gaussian process that guesses how fast untried configs are, and how far off it may be."""

import math

import numpy as np

from gpumon.search.features import Encoder, Floats

_NOISE = 0.02
_PRIOR_SPREAD, _PRIOR_FREEDOM = 0.7, 4
"""Of the logarithm of each weight."""
_LEAST_RANGE = math.log(1.05)
_SLOPE_SPREAD = 0.7
"""Of how far a hint is believed, as a share of how far it is at first."""


def merits_of(times_ms: Floats) -> tuple[Floats, float]:
    """Minus the logarithm of each time, standardised, and how many logarithms a unit is.

    Only how the fast ones differ matters. So the slower half all count alike, and no outlier can
    bend the fit. A failure, whose time is infinite, is one standard deviation worse than those.
    """
    logs = np.log(np.maximum(times_ms, 1e-12))
    if not len(worked := logs[np.isfinite(logs)]):
        return np.zeros(len(logs)), _LEAST_RANGE
    merits = -np.minimum(logs, max(np.median(worked), worked.min() + _LEAST_RANGE))
    merits[np.isinf(logs)] -= max(merits.std(), _LEAST_RANGE / 4)
    unit = max(float(merits.std()), _LEAST_RANGE / 4)
    return (merits - merits.mean()) / unit, unit


def ranks_of(times_ms: Floats) -> Floats:
    """As merits, by their order alone. No peak then towers over the slopes that lead to others."""
    order = np.sort(times_ms)
    ranks = np.searchsorted(order, times_ms) + np.searchsorted(order, times_ms, "right")
    merits: Floats = (ranks.mean() - ranks) / max(ranks.std(), 1)
    return merits


def _likeness(some: Floats, others: Floats) -> Floats:
    exponents: Floats = some @ (2 * others.T)
    exponents -= np.square(some).sum(1)[:, None]
    exponents -= np.square(others).sum(1)
    return np.exp(exponents, out=exponents)


class Surrogate:
    """Merit is a constant, plus a line in each hint, plus a smooth function of the config.

    A row holds a config's columns and then its hints. Each hint's slope is learned, from where
    ``slopes`` has it, so one that misleads is soon ignored.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._block_of = encoder.block_of
        self._log_weights = self._prior = np.log([*encoder.weights, _NOISE])

    def fit(self, rows: Floats, merits: Floats, slopes: Floats, steps: int) -> None:
        """Move the weights some steps towards the likeliest, from where the last fit left them."""
        self._rows, self._slopes, count = rows.astype(float), slopes, len(rows)
        hints = self._rows[:, len(self._block_of) :]
        self._centre = hints.mean(0)
        self._pull: Floats | None = None
        self._surprises = surprises = merits - (hints - self._centre) @ slopes
        for _ in range(steps):
            points, lines = self._split(self._rows)
            inverse = np.linalg.inv(self._among(points, lines))
            pull = inverse @ surprises
            excess = np.outer(pull, pull) / ((surprises @ pull + 2) / (count + 2)) - inverse
            pairs = excess * _likeness(points, points)
            by_column = (points * (pairs @ points)).sum(0) - pairs.sum(1) @ np.square(points)
            by_block = np.bincount(self._block_of, by_column, len(self._prior) - 1)
            gradient = np.append(by_block, self._noise * np.trace(excess) / 2)
            drift = self._log_weights - self._prior  # under Student's t, so evidence can win
            gradient -= drift / (_PRIOR_SPREAD**2 + drift**2 / _PRIOR_FREEDOM)
            step = 0.5 * gradient / (1 + count / 30)
            self._log_weights = self._log_weights + np.clip(step, -0.5, 0.5)

    def predict(self, rows: Floats, pending: Floats) -> tuple[Floats, Floats]:
        """Means and standard deviations. Little doubt is left near what is being tried."""
        count = len(self._rows)
        points, lines = self._split(np.vstack([self._rows, pending]))
        whitener = np.linalg.inv(np.linalg.cholesky(self._among(points, lines)))
        known = whitener[:count, :count] @ self._surprises
        shares = whitener.astype(np.float32) @ self._covariance(points, lines, rows)
        doubt = 2 + np.square(self._hints(rows) * _SLOPE_SPREAD).sum(1)
        doubt -= np.einsum("ij,ij->j", shares, shares)
        means = known.astype(np.float32) @ shares[:count] + self._hints(rows).sum(1)
        return means, np.sqrt(np.maximum(doubt, 1e-6) * (known @ known + 2) / (count + 2))

    def means(self, rows: Floats) -> Floats:
        """Much cheaper than ``predict``."""
        points, lines = self._split(self._rows)
        if self._pull is None:
            self._pull = np.linalg.solve(self._among(points, lines), self._surprises)
        means = self._pull @ self._covariance(points, lines, rows) + self._hints(rows).sum(1)
        return np.asarray(means, np.float32)

    def distances(self, rows: Floats, centre: Floats) -> Floats:
        """Squared, and less a constant."""
        weights = np.append(np.exp(self._log_weights[self._block_of]), 0).astype(np.float32)
        distances: Floats = (rows - 2 * centre) * rows @ weights
        return distances

    def _among(self, points: Floats, lines: Floats) -> Floats:
        return _likeness(points, points) + lines @ lines.T + self._noise * np.eye(len(lines))

    @property
    def _noise(self) -> float:
        return math.exp(self._log_weights[-1]) + 1e-3

    def _hints(self, rows: Floats) -> Floats:
        hints: Floats = (rows[:, len(self._block_of) :] - self._centre) * self._slopes
        return hints

    def _split(self, rows: Floats) -> tuple[Floats, Floats]:
        scales = np.exp(self._log_weights[self._block_of] / 2).astype(rows.dtype)
        lines = np.column_stack([np.ones(len(rows)), self._hints(rows) * _SLOPE_SPREAD])
        return rows[:, : len(scales)] * scales, lines.astype(rows.dtype)

    def _covariance(self, points: Floats, lines: Floats, rows: Floats) -> Floats:
        other_points, other_lines = self._split(rows)
        covariance = _likeness(points.astype(np.float32), other_points)
        covariance += lines.astype(np.float32) @ other_lines.T
        return covariance
