"""A penalised tensor-product spline whose logit is monotonic in CVS and unconstrained in DBH."""

from functools import cache

import numpy as np
from scipy.interpolate import BSpline
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from treecensus.fire.logistic import (
    SEPARATION_MESSAGE,
    BinomialGroups,
    LogisticFit,
    ModelFitError,
    compute_derivatives,
    compute_deviance,
)
from treecensus.typing import BoolArray, FloatArray

# Knots are denser near full scorch, where mortality increases fastest.
CVS_KNOTS = (0.0, 10.0, 30.0, 50.0, 70.0, 85.0, 95.0, 99.0, 100.0)
_DBH_KNOT_COUNT = 5
_SMOOTHING_VALUES = (10, 1, 0.1, 0.01)
# Keeps the logit finite where every tree died or none did.
_RIDGE = 0.005
# Exceeds any logit in magnitude; added to unconstrained coefficients so that NNLS never bounds
# them.
_NNLS_OFFSET = 1000.0


def compute_dbh_knots(dbh_cm: FloatArray) -> tuple[float, ...]:
    min_cm = float(dbh_cm.min())
    return tuple(np.geomspace(min_cm, max(dbh_cm.max(), min_cm * 1.01), _DBH_KNOT_COUNT).tolist())


def build_spline_design(
    cvs_pct: FloatArray,
    dbh_cm: FloatArray,
    knots_pct: tuple[float, ...],
    knots_cm: tuple[float, ...],
) -> FloatArray:
    """Multiply B-splines in log DBH by a constant and by I-splines in CVS.

    With non-negative I-spline coefficients, the surface is monotonic in CVS at every DBH.
    """
    cvs_basis = _evaluate_basis(cvs_pct, np.array(knots_pct))[:, ::-1].cumsum(axis=1)[:, ::-1]
    dbh_basis = _evaluate_basis(np.log(dbh_cm), np.log(knots_cm))
    design: FloatArray = (cvs_basis[:, :, None] * dbh_basis[:, None, :]).reshape(len(cvs_basis), -1)
    return design


def fit_spline(
    cvs_pct: FloatArray, dbh_cm: FloatArray, dead: BoolArray, knots_cm: tuple[float, ...]
) -> LogisticFit:
    """Fit with the smoothing that minimises AIC; the covariance is Bayesian, unconstrained."""
    # Rounding, far below the spline's resolution, bounds the cost for any number of trees.
    groups = BinomialGroups.from_trees(
        np.round(cvs_pct), np.exp(np.round(np.log(dbh_cm) * 25) / 25), dead
    )
    design = build_spline_design(groups.cvs_pct, groups.dbh_cm, CVS_KNOTS, knots_cm)
    best_fit, beta = None, np.zeros(design.shape[1])
    for smoothing in _SMOOTHING_VALUES:
        fit = _fit_penalised(design, groups, _build_penalty(smoothing), beta)
        if best_fit and fit.aic >= best_fit.aic:
            break
        best_fit, beta = fit, fit.coefficients
    assert best_fit is not None
    return best_fit


def _evaluate_basis(values: FloatArray, knots: FloatArray) -> FloatArray:
    splines = BSpline(np.pad(knots, 2, "edge"), np.eye(len(knots) + 1), 2)
    basis: FloatArray = splines(values.clip(knots[0], knots[-1]))
    return basis


@cache
def _build_penalty(smoothing: float) -> FloatArray:
    """Penalise curvature in CVS, curvature in DBH, and change of the CVS slope with DBH."""
    cvs_identity, dbh_identity = np.eye(len(CVS_KNOTS) + 1), np.eye(_DBH_KNOT_COUNT + 1)
    cumulative = np.tril(np.ones_like(cvs_identity))
    differences = np.vstack(
        [
            np.kron(np.diff(cumulative, 2, axis=0), dbh_identity),
            np.kron(cumulative, np.diff(dbh_identity, 2, axis=0)),
            np.kron(cvs_identity[1:], np.diff(dbh_identity, axis=0)),
        ]
    )
    ridge = _RIDGE * np.eye(differences.shape[1])
    penalty: FloatArray = smoothing * differences.T @ differences + ridge
    return penalty


def _fit_penalised(
    design: FloatArray, groups: BinomialGroups, penalty: FloatArray, beta: FloatArray
) -> LogisticFit:
    offset = np.where(np.arange(len(beta)) <= _DBH_KNOT_COUNT, _NNLS_OFFSET, 0)

    def compute_loss(trial: FloatArray) -> float:
        deviance = compute_deviance(design @ trial, groups.dead, groups.alive)
        return deviance + float(trial @ penalty @ trial)

    loss = compute_loss(beta)
    for _ in range(100):
        score, information = compute_derivatives(design, design @ beta, groups.dead, groups.alive)
        factor = cholesky(information + penalty, check_finite=False)
        target = factor @ (beta + offset)
        target += solve_triangular(factor, score - penalty @ beta, trans="T")
        step = nnls(factor, target, maxiter=50 * len(beta))[0] - offset - beta
        while (trial_loss := compute_loss(beta + step)) > loss + 1e-6:
            step /= 2
        beta, improvement, loss = beta + step, loss - trial_loss, trial_loss
        if improvement < 1e-2:
            free_index = np.ix_(*[beta + offset > 0] * 2)
            effective_df = np.trace(
                np.linalg.solve((information + penalty)[free_index], information[free_index])
            )
            fit_deviance = compute_deviance(design @ beta, groups.dead, groups.alive)
            covariance = np.linalg.inv(information + penalty).astype(float)
            return LogisticFit(beta, covariance, fit_deviance, float(effective_df))
    raise ModelFitError(SEPARATION_MESSAGE)
