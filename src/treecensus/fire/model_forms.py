"""The local models of Furniss et al. 2019, and the spline, fitted to one species."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treecensus.fire.config import FitConfig, ModelForm
from treecensus.fire.logistic import (
    SEPARATION_MESSAGE,
    BinomialGroups,
    LogisticFit,
    ModelFitError,
    fit_logistic,
)
from treecensus.fire.models import MAX_POWER, MortalityModel, Term, build_polynomial_design
from treecensus.fire.spline import CVS_KNOTS, compute_dbh_knots, fit_spline
from treecensus.typing import BoolArray, FloatArray, IntArray

# CVS bins 20 % wide, with a 10 % bin at each end.
_BIN_EDGES_PCT = (10, 30, 50, 70, 90)
MIN_EVENTS = 10
_EVENTS_PER_SLOPE = 5
# A logit standard error above this spans all probabilities: quasi-complete separation.
_MAX_LOGIT_ERROR = 10
_CVS_GRID_PCT = np.linspace(0, 100, 1001)


class TreeSample(NamedTuple):
    cvs_pct: FloatArray
    dbh_cm: FloatArray
    dead: BoolArray

    def take_rows(self, rows: BoolArray | IntArray) -> TreeSample:
        return TreeSample(self.cvs_pct[rows], self.dbh_cm[rows], self.dead[rows])


class _CandidateFit(NamedTuple):
    terms: list[Term]
    fit: LogisticFit


def select_rarefied_rows(cvs_pct: FloatArray, seed: Sequence[int]) -> IntArray:
    """Sample equally many trees from each CVS bin: the size of the smallest non-empty bin."""
    bins, rng = np.digitize(cvs_pct, _BIN_EDGES_PCT), np.random.default_rng(seed)
    bin_rows = [np.flatnonzero(bins == index) for index in np.unique(bins)]
    sample_size = min(map(len, bin_rows), default=0)
    samples = [rng.choice(rows, sample_size, replace=False) for rows in bin_rows]
    return np.concatenate([np.empty(0, int), *samples])


class SpeciesFitter:
    """Fits model forms to the trees of one species, caching intermediate results."""

    def __init__(self, trees: TreeSample, options: FitConfig, seed: Sequence[int]) -> None:
        self._trees, self._options, self._seed = trees, options, seed
        self._degrees = [options.degree] if options.degree else [1, 2, 3]

    def fit(self, form: ModelForm) -> MortalityModel:
        """Fit `form`, or raise ModelFitError with text to follow "cannot be fitted because"."""
        _check_events(self._trees, MIN_EVENTS, "")
        fit_functions: dict[ModelForm, Callable[[], MortalityModel]] = {
            "cvs": lambda: self._cvs_model,
            "cvs_mono": self._fit_cvs_mono,
            "cvs_dbh": self._fit_cvs_dbh,
            "cvs_gt10": self._fit_cvs_gt10,
            "dbh": self._fit_dbh,
            "spline": self._fit_spline,
        }
        return fit_functions[form]()

    @cached_property
    def _rarefied_trees(self) -> TreeSample:
        return self._rarefy_trees(self._trees)

    @cached_property
    def _cvs_model(self) -> MortalityModel:
        return self._fit_cvs(self._rarefied_trees)

    def _rarefy_trees(self, trees: TreeSample) -> TreeSample:
        if not self._options.rarefy:
            return trees
        sample = trees.take_rows(select_rarefied_rows(trees.cvs_pct, self._seed))
        _check_events(sample, MIN_EVENTS, " after rarefaction (--no-rarefy keeps all trees)")
        return sample

    def _fit_cvs(self, trees: TreeSample) -> MortalityModel:
        term_sets = ([(power, 0) for power in range(degree + 1)] for degree in self._degrees)
        return _build_model(trees, _select_by_aic(_group_by_cvs(trees), term_sets))

    def _fit_cvs_gt10(self) -> MortalityModel:
        large_trees = self._trees.take_rows(self._trees.dbh_cm >= 10)
        _check_events(large_trees, MIN_EVENTS, " of 10 cm DBH or more")
        return self._fit_cvs(self._rarefy_trees(large_trees))

    def _fit_dbh(self) -> MortalityModel:
        trees = self._trees
        groups = BinomialGroups.from_trees(np.zeros(len(trees.dead)), trees.dbh_cm, trees.dead)
        term_sets = ([(0, power) for power in range(degree + 1)] for degree in self._degrees)
        return _build_model(trees, _select_by_aic(groups, term_sets))

    def _fit_cvs_dbh(self) -> MortalityModel:
        """Fit the CVS terms and their DBH interactions, lowering the degree if the fit fails."""
        groups = BinomialGroups.from_trees(*self._rarefied_trees)
        degree = len(self._cvs_model.terms) - 1
        while True:
            try:
                terms = [(power, dbh_power) for dbh_power in (0, 1) for power in range(degree + 1)]
                return _build_model(self._rarefied_trees, _fit_terms(groups, terms))
            except ModelFitError:
                if degree == min(self._degrees):
                    raise
                degree -= 1

    def _fit_cvs_mono(self) -> MortalityModel:
        """Run the paper's power search with and without CVS²; fall back to an increasing line."""
        groups = _group_by_cvs(self._rarefied_trees)
        linear_fit = _fit_terms(groups, [(0, 0), (1, 0)])
        search_results = [
            _search_power(groups, [*linear_fit.terms, *square]) for square in ([(2, 0)], [])
        ]
        candidates = list(filter(None, search_results))
        if not candidates and not _is_nondecreasing(linear_fit):
            raise ModelFitError("its mortality does not rise with scorch")
        best_fit = min(candidates, key=lambda candidate: candidate.fit.aic, default=linear_fit)
        return _build_model(self._rarefied_trees, best_fit)

    def _fit_spline(self) -> MortalityModel:
        """Fit on all trees: rarefaction is only needed to keep polynomials monotonic."""
        trees = self._trees
        # Check for separation first: the penalty would mask it with a finite but arbitrary slope.
        _fit_terms(_group_by_cvs(trees), [(0, 0), (1, 0)])
        knots_cm = compute_dbh_knots(trees.dbh_cm)
        return _build_model(trees, _CandidateFit([], fit_spline(*trees, knots_cm)), knots_cm)


def _check_events(trees: TreeSample, min_count: int, qualifier: str) -> None:
    dead_count, alive_count = int(trees.dead.sum()), int((~trees.dead).sum())
    if min(dead_count, alive_count) < min_count:
        raise ModelFitError(
            f"it has too few {'deaths' if dead_count < alive_count else 'survivors'}: "
            f"{dead_count:,} dead and {alive_count:,} living trees{qualifier}, where {min_count} "
            "of each are needed"
        )


def _group_by_cvs(trees: TreeSample) -> BinomialGroups:
    return BinomialGroups.from_trees(trees.cvs_pct, np.zeros(len(trees.dead)), trees.dead)


def _fit_terms(groups: BinomialGroups, terms: list[Term]) -> _CandidateFit:
    event_count = min(groups.dead.sum(), groups.alive.sum())
    min_events = _EVENTS_PER_SLOPE * (len(terms) - 1)
    if event_count < min_events:
        raise ModelFitError(
            f"it has too few deaths or survivors for {len(terms)} coefficients: {event_count:.0f}, "
            f"where {min_events} are needed"
        )
    design = build_polynomial_design(groups.cvs_pct, groups.dbh_cm, terms)
    fit = fit_logistic(design, groups.dead, groups.alive)
    if fit.max_logit_error > _MAX_LOGIT_ERROR:
        raise ModelFitError(SEPARATION_MESSAGE)
    return _CandidateFit(terms, fit)


def _select_by_aic(groups: BinomialGroups, term_sets: Iterable[list[Term]]) -> _CandidateFit:
    """Return the nested model with the lowest AIC; the smallest model must be fittable."""
    base_terms, *larger_term_sets = term_sets
    candidates = [_fit_terms(groups, base_terms)]
    for terms in larger_term_sets:
        with suppress(ModelFitError):
            candidates.append(_fit_terms(groups, terms))
    return min(candidates, key=lambda candidate: candidate.fit.aic)


def _search_power(groups: BinomialGroups, lower_terms: list[Term]) -> _CandidateFit | None:
    """Increase the power from the lowest that gives a monotonic curve while AIC decreases."""
    best_fit = None
    for power in range(4, MAX_POWER + 1):
        try:
            candidate = _fit_terms(groups, [*lower_terms, (power, 0)])
        except ModelFitError:
            break
        if best_fit and (candidate.fit.aic >= best_fit.fit.aic or not _is_nondecreasing(candidate)):
            break
        best_fit = candidate if _is_nondecreasing(candidate) else None
    return best_fit


def _is_nondecreasing(candidate: _CandidateFit) -> bool:
    powers = np.array([power for power, _ in candidate.terms[1:]])
    slopes = _CVS_GRID_PCT[:, None] ** (powers - 1) @ (powers * candidate.fit.coefficients[1:])
    return bool((slopes >= 0).all())


def _build_model(
    trees: TreeSample, candidate: _CandidateFit, knots_cm: tuple[float, ...] = ()
) -> MortalityModel:
    terms, fit = candidate
    return MortalityModel(
        trees=len(trees.dead),
        dead=int(trees.dead.sum()),
        aic=fit.aic,
        parameters=fit.parameter_count,
        cvs_pct=(trees.cvs_pct.min(), trees.cvs_pct.max()),
        dbh_cm=(trees.dbh_cm.min(), trees.dbh_cm.max()),
        terms=terms,
        knots_pct=CVS_KNOTS if knots_cm else (),
        knots_cm=knots_cm,
        coefficients=fit.coefficients.tolist(),
        covariance=fit.covariance.tolist(),
    )
