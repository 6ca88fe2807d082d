"""Lookup of FOFEM species by USDA code, scientific name or common name."""

import difflib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from treecensus.io.tables.names import normalize_name

# The numbers of FOFEM's special equations.
SPRUCE, ASPEN, LONGLEAF, BLACK_HILLS = 3, 4, 5, 21
# Current names and codes of the species that FOFEM lists under older ones.
_SYNONYMS = {
    "Notholithocarpus densiflorus": "LIDE3",
    "NODE3": "LIDE3",
    "Populus balsamifera ssp. trichocarpa": "POBAT",
    "Populus balsamifera subsp. trichocarpa": "POBAT",
    "QUDO": "QUDU",
    "Quercus montana": "QUMO4",
    "Sequoiadendron giganteum": "SEGI2",
}
# A binomial followed by a variety or an author.
_QUALIFIED_NAME_PATTERN = re.compile(
    r"([A-Za-z]+[ _][a-z-]+)[ _]+(?:(?:var|ssp|subsp)\b|\(|[A-Z][a-z]*\b).*"
)


class FofemSpecies(NamedTuple):
    code: str
    scientific_name: str
    common_name: str
    equation: int
    bark_per_dbh: float
    # The species-level code; `code` may denote a variety.
    taxon: str

    @property
    def requires_flame_length(self) -> bool:
        return self.equation in (ASPEN, BLACK_HILLS)


@cache
def _load_species_index() -> dict[str, FofemSpecies]:
    index: dict[str, FofemSpecies] = {}
    for line in Path(__file__).with_name("species.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        scientific_name, common_name, equation, bark_per_dbh, code_list = line.split(" | ")
        codes = code_list.split()
        key = normalize_name(scientific_name)
        taxon = index[key].code if key in index else codes[0]
        for code in codes:
            index[normalize_name(code)] = FofemSpecies(
                code, scientific_name, common_name, int(equation), float(bark_per_dbh), taxon
            )
        genus, epithet = scientific_name.split()[:2]
        names = [scientific_name, common_name]
        if epithet == "species" and codes[0].endswith("SPP"):
            names += [genus, f"{genus} sp", f"{genus} spp"]
        for name in names:
            index.setdefault(normalize_name(name), index[normalize_name(codes[0])])
    return index | {
        normalize_name(name): index[normalize_name(code)] for name, code in _SYNONYMS.items()
    }


def find_species(name: str) -> FofemSpecies | None:
    index, match = _load_species_index(), _QUALIFIED_NAME_PATTERN.fullmatch(name)
    return index.get(normalize_name(name)) or (
        index.get(normalize_name(match[1])) if match else None
    )


def suggest_species(name: str) -> str:
    """Return a "did you mean" hint with the closest species, or "" if there is none."""
    key, index = normalize_name(name), _load_species_index()
    # Field crews omit a code's trailing digits, so it may match several species.
    matches = [candidate for candidate in index if candidate.rstrip("0123456789") == key]
    matches = matches or difflib.get_close_matches(key[:60], index, n=2, cutoff=0.75)
    suggestions = {
        f"{index[candidate].code} ({index[candidate].common_name})" for candidate in matches[:3]
    }
    return f" (did you mean {' or '.join(sorted(suggestions))}?)" if suggestions else ""
