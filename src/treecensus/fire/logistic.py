"""Logistic regression by Newton's method, on trees grouped by equal predictors."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from treecensus.typing import BoolArray, FloatArray

_MAX_STEPS = 40
SEPARATION_MESSAGE = (
    "its dead and living trees hardly overlap (separation), so the coefficients have no finite "
    "estimate"
)


class ModelFitError(Exception):
    """A model cannot be fitted to a species; the message gives the reason."""


class BinomialGroups(NamedTuple):
    cvs_pct: FloatArray
    dbh_cm: FloatArray
    dead: FloatArray
    alive: FloatArray

    @classmethod
    def from_trees(cls, cvs_pct: FloatArray, dbh_cm: FloatArray, dead: BoolArray) -> BinomialGroups:
        pairs, group_index = np.unique(cvs_pct + 1j * dbh_cm, return_inverse=True)
        dead_counts = np.bincount(group_index, dead).astype(float)
        tree_counts = np.bincount(group_index)
        return cls(pairs.real.copy(), pairs.imag.copy(), dead_counts, tree_counts - dead_counts)


class LogisticFit(NamedTuple):
    coefficients: FloatArray
    covariance: FloatArray
    deviance: float
    parameter_count: float
    # The largest standard error of the logit at any fitted tree.
    max_logit_error: float = 0

    @property
    def aic(self) -> float:
        return self.deviance + 2 * self.parameter_count


def compute_deviance(logit: FloatArray, dead: FloatArray, alive: FloatArray) -> float:
    log_p = log_expit(logit)
    return float(-2 * (dead @ log_p + alive @ (log_p - logit)))


def compute_derivatives(
    design: FloatArray, logit: FloatArray, dead: FloatArray, alive: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the score vector and the Fisher information of the log-likelihood."""
    p, q = expit(logit), expit(-logit)
    return (dead * q - alive * p) @ design, (design.T * ((dead + alive) * p * q)) @ design


def fit_logistic(design: FloatArray, dead: FloatArray, alive: FloatArray) -> LogisticFit:
    """Compute the maximum-likelihood fit, matching R's `glm`.

    Convergence is tested on the step size, not the deviance: under separation the deviance
    converges while the coefficients diverge.
    """
    scales = np.abs(design).max(axis=0)
    if len(design) < len(scales) or not scales.all():
        raise ModelFitError("its trees have too few distinct values of scorch or diameter")
    design = design / scales
    beta, logit = np.zeros(len(scales)), np.zeros(len(design))
    deviance = compute_deviance(logit, dead, alive)
    for _ in range(_MAX_STEPS):
        score, information = compute_derivatives(design, logit, dead, alive)
        try:
            step = np.linalg.solve(information, score)
        except np.linalg.LinAlgError:
            break
        logit_step = design @ step
        if not np.isfinite(step_size := np.abs(logit_step).max()):
            break
        max_deviance = deviance * (1 + 1e-10)
        while (trial_deviance := compute_deviance(logit + logit_step, dead, alive)) > max_deviance:
            step, logit_step = step / 2, logit_step / 2
        beta, logit, deviance = beta + step, logit + logit_step, trial_deviance
        if step_size < 1e-7:
            covariance = np.linalg.inv(information)
            variances = ((design @ covariance) * design).sum(axis=1)
            if np.linalg.cond(information) > 1e14:
                break
            covariance = covariance / np.outer(scales, scales)
            max_logit_error = float(variances.max() ** 0.5)
            return LogisticFit(beta / scales, covariance, deviance, len(beta), max_logit_error)
    raise ModelFitError(SEPARATION_MESSAGE)
