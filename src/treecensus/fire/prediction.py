"""The probability of mortality of each tree in a table."""

import logging

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire.config import FOFEM_VARIANTS, ModelForm, PredictConfig
from treecensus.fire.fofem import predict_fofem, reject_unpredicted
from treecensus.fire.models import Models
from treecensus.fire.stems import read_stems, reject_species
from treecensus.fire.table import StemTable

log = logging.getLogger(__name__)


def predict_mortality(
    table: StemTable, model: str | Models, form: ModelForm | None
) -> pd.DataFrame:
    """Return the stems with their predictions; record a row error for each tree without one."""
    if isinstance(model, Models):
        is_dbh_only = form == "dbh" or set(model.summary()["model"]) == {"dbh"}
        stems = read_stems(table, require_scorch=not is_dbh_only)
        predictions = model.predict_stems(stems, form)
        reason = f"has no {form or 'fitted'} model in the file"
        reject_species(table, stems, predictions["equation"] == "", reason)
    elif model not in FOFEM_VARIANTS:
        raise InputError(
            f"Unknown model {model!r}. Expected {', '.join(FOFEM_VARIANTS)} or fitted models."
        )
    elif form:
        raise InputError(f"--form applies only to fitted models, not to {model}.")
    else:
        stems = read_stems(table)
        predictions = predict_fofem(table, stems, direct=model == "fofem-direct")
        reject_unpredicted(table, stems, predictions)
    return stems.join(predictions)


def predict_table(trees: pd.DataFrame, model: str | Models, options: PredictConfig) -> pd.DataFrame:
    table = StemTable(trees, options)
    predictions = predict_mortality(table, model, options.form)
    is_valid = table.check_rows()
    results = predictions.loc[:, "p_mortality":].copy()
    results["flags"] = np.where(
        is_valid, results["flags"].str.removesuffix("; "), table.format_row_errors()
    )
    results.loc[~is_valid, results.columns.str.startswith("p_")] = np.nan
    results.loc[~is_valid, ["equation", "out_of_range"]] = "", False
    results.insert(len(results.columns) - 3, "usda_code", predictions["code"])
    if flagged_count := results["out_of_range"].sum():
        log.info(
            "%s of %s trees are outside their equation's fitted range", flagged_count, len(trees)
        )
    return append_result_columns(trees, results)


def append_result_columns(trees: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Return `trees` with `results` appended, renaming clashing input columns to NAME_input."""
    new_names, used_names = {}, {*trees.columns, *results.columns}
    for name in results.columns.intersection(trees.columns):
        new_names[name] = name
        while new_names[name] in used_names:
            new_names[name] += "_input"
    return trees.rename(columns=new_names).assign(**{n: results[n].to_numpy() for n in results})
