"""Trees with observed outcomes, and the models fitted to them."""

import zlib
from collections import defaultdict
from functools import cached_property, partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from treecensus.errors import InputError
from treecensus.fire.config import MODEL_FORMS, FitConfig, ModelForm
from treecensus.fire.logistic import ModelFitError
from treecensus.fire.model_forms import SpeciesFitter, TreeSample
from treecensus.fire.models import Models, MortalityModel
from treecensus.fire.outcomes import check_status_polarity, read_outcomes, select_outcome
from treecensus.fire.species import suggest_species
from treecensus.fire.stems import read_stems
from treecensus.fire.table import AnalysisNotes, StemTable
from treecensus.typing import IntArray

_MAX_SPECIES = 2000
# The matrices are small: extra BLAS threads only busy-wait, and make rounding nondeterministic.
limit_blas_threads = partial(threadpool_limits, 1, "blas")


class MortalityStudy:
    """Trees with observed outcomes; `stems` holds the valid ones, indexed by table position."""

    def __init__(self, table: StemTable, options: FitConfig) -> None:
        self.table, self.options, self.notes = table, options, AnalysisNotes()
        self.forms = [form for form in MODEL_FORMS if form in options.models]
        stems = read_stems(table, require_scorch=set(options.models) != {"dbh"})
        outcomes = read_outcomes(table)
        dead, at_risk = select_outcome(table, outcomes, options.outcome)
        is_valid = table.check_rows()
        check_status_polarity(
            table, outcomes["dead"].to_numpy()[is_valid], stems["cvs_pct"].to_numpy()[is_valid]
        )
        if invalid_count := (~is_valid).sum():
            self.notes.append(
                f"{invalid_count:,} trees with invalid or missing values are excluded."
            )
        if immediate_count := (is_valid & ~at_risk).sum():
            self.notes.add_warning(
                f"{immediate_count:,} trees that died immediately are excluded from delayed "
                "mortality."
            )
        self.all_stems = stems.join(outcomes).assign(stem_dead=outcomes["dead"], dead=dead)
        self.stems = self.all_stems[is_valid & at_risk]
        if self.stems.empty:
            raise InputError(
                "No tree survived the first census, so delayed mortality cannot be analysed."
            )
        counts = self.stems["species"].value_counts().sort_index()
        if len(counts) > _MAX_SPECIES:
            raise InputError(
                f"The table has {len(counts):,} species; the limit is {_MAX_SPECIES:,}."
            )
        rows = self.stems.groupby("species").indices
        # Each species' row positions in `stems`, most common species first.
        self.species_rows: dict[str, IntArray] = {
            name: rows[name] for name in counts.sort_values(ascending=False, kind="stable").index
        }
        self.trees = TreeSample(
            self.stems["cvs_pct"].fillna(0).to_numpy(),
            self.stems["dbh_cm"].to_numpy(),
            self.stems["dead"].to_numpy(),
        )
        self._warn_unknown_species()

    def derive_seed(self, species: str, *extra_keys: int) -> list[int]:
        """Derive the seed from the species name, so results do not depend on other species."""
        return [self.options.seed, zlib.crc32(species.encode()), *extra_keys]

    @cached_property
    def models(self) -> Models:
        species_models: dict[str, dict[ModelForm, MortalityModel]] = defaultdict(dict)
        for name, rows in self.species_rows.items():
            fitter = SpeciesFitter(self.trees.take_rows(rows), self.options, self.derive_seed(name))
            failures = defaultdict(list)
            for form in self.forms:
                try:
                    model = fitter.fit(form)
                except ModelFitError as error:
                    failures[str(error)].append(form)
                else:
                    species_models[name][form] = model
            for message, forms in failures.items():
                subject = "no model can" if forms == self.forms else f"{', '.join(forms)} cannot"
                self.notes.add_warning(f"{name}: {subject} be fitted, because {message}.")
        return Models(
            outcome=self.options.outcome,
            rarefied=self.options.rarefy,
            seed=self.options.seed,
            species=species_models,
            notes=self.notes,
        )

    def _warn_unknown_species(self) -> None:
        unknown_stems = self.stems[self.stems["code"] == ""]
        for name, rows in unknown_stems.groupby("species", sort=False).groups.items():
            mask = np.zeros(len(self.table), bool)
            mask[rows] = True
            reason = f"is not a species of FOFEM{suggest_species(name)}, so only local models apply"
            message = self.table.describe_rows(mask, self.table.get_column("species"), reason)
            self.notes.add_warning(f"{message[0].upper()}{message[1:]}.")


def fit_table(trees: pd.DataFrame, options: FitConfig) -> Models:
    study = MortalityStudy(StemTable(trees, options), options)
    if not study.forms:
        raise InputError(
            f"There is nothing to fit: --models must include one of {', '.join(MODEL_FORMS)}."
        )
    with limit_blas_threads():
        models = study.models
    if not models.species:
        raise InputError(" ".join(["No species could be fitted.", *models.notes[:3]]))
    return models
