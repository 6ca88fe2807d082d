"""Stand-level error by quadrat size, compared with the paper's non-spatial null model."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from treecensus.fire.config import CrossValidationConfig
from treecensus.fire.metrics import compute_percent_error
from treecensus.fire.stemmap import M2_PER_HA, PlotWindow, StemMap
from treecensus.typing import BoolArray, FloatArray, IntArray

# 0.04 to 2.56 ha
QUADRAT_SIDES_M = tuple(range(20, 161, 20))
SCALE_COLUMNS = ["model", "area_ha", "quadrat", "trees", "error_pct", "null_error_pct"]
# The outermost trees lie slightly inside the plot; this tolerance keeps the last row of quadrats.
_FIT_TOLERANCE = 0.02


def generate_quadrats(
    stem_map: StemMap, side_m: float, rng: np.random.Generator
) -> Iterator[tuple[PlotWindow, IntArray]]:
    """Yield the non-empty cells of a randomly offset grid, shuffled, with their tree rows."""
    corner, sides_m = np.array(stem_map.window[:2]), np.array(stem_map.window.sides_m)
    counts = np.floor(sides_m / side_m + _FIT_TOLERANCE).astype(int)
    origin = corner + rng.random(2) * (sides_m - counts * side_m)
    cell_xy = np.floor((np.column_stack([stem_map.x, stem_map.y]) - origin) / side_m).astype(int)
    tree_rows = np.flatnonzero(((cell_xy >= 0) & (cell_xy < counts)).all(axis=1))
    column, row = cell_xy[tree_rows].T
    cells = pd.Series(tree_rows).groupby(row * counts[0] + column).indices
    for cell in rng.permutation(list(cells)):
        x, y = origin + side_m * np.array([cell % counts[0], cell // counts[0]])
        yield PlotWindow(x, y, x + side_m, y + side_m), tree_rows[cells[cell]]


def compute_error_by_scale(
    stem_map: StemMap, predictions: pd.DataFrame, dead: BoolArray, options: CrossValidationConfig
) -> pd.DataFrame:
    """Compute each quadrat's error, and that of equally many trees sampled from the plot."""
    rows = []
    probabilities: dict[str, FloatArray] = {
        model: predictions[model].to_numpy() for model in predictions
    }
    valid_rows = {model: np.flatnonzero(~np.isnan(p)) for model, p in probabilities.items()}
    for side_m in QUADRAT_SIDES_M:
        quadrats = generate_quadrats(
            stem_map, side_m, np.random.default_rng([options.seed, side_m])
        )
        for number, (_, quadrat_rows) in enumerate(islice(quadrats, options.quadrats), start=1):
            for model, p in probabilities.items():
                if len(tree_rows := quadrat_rows[~np.isnan(p[quadrat_rows])]):
                    rng = np.random.default_rng([options.seed, side_m, number])
                    null_rows = rng.choice(valid_rows[model], len(tree_rows), replace=False)
                    errors = (
                        compute_percent_error(p[trees], dead[trees])
                        for trees in (tree_rows, null_rows)
                    )
                    rows.append((model, side_m**2 / M2_PER_HA, number, len(tree_rows), *errors))
    return pd.DataFrame(rows, columns=SCALE_COLUMNS)
