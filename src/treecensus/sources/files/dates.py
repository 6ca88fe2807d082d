"""Acquisition dates of imagery, from file tags and paths."""

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from posixpath import commonpath

_DATE_TAGS = ("ACQUISITION_DATE", "ACQUISITIONDATETIME", "DATE_ACQUIRED", "DATETIME", "DATE")
_FIRST_YEAR = 1990


def parse_acquisition_date(name: str, tags: dict[str, str]) -> dt.date | None:
    """Return the first date in `tags` or `name`; NAIP names put acquisition before processing."""
    for text in (*(tags.get(tag, "") for tag in _DATE_TAGS), name):
        for year, _, month, day in re.findall(r"(?<!\d)(\d{4})([-_:/]?)(\d\d)\2(\d\d)(?!\d)", text):
            with suppress(ValueError):
                if _is_plausible_year(int(year)):
                    return dt.date(int(year), int(month), int(day))
    return None


def infer_years(paths: Sequence[str]) -> list[int | None]:
    """Return the only year in each file name, else in the directories below the common one.

    A year in the common parent directory is ignored, since it may be the download year.
    """
    path_parts = [path.rpartition("/")[::2] for path in paths]
    depth = len(PurePosixPath(commonpath([directory for directory, _ in path_parts])).parts)
    path_parts = [
        ("/".join(PurePosixPath(directory).parts[depth:]), name) for directory, name in path_parts
    ]
    directory_years, name_years = map(_find_unique_years, zip(*path_parts, strict=True))
    return [name_years[name] or directory_years[directory] for directory, name in path_parts]


def _find_unique_years(texts: Iterable[str]) -> dict[str, int | None]:
    """Return each text's only year; 2000 in tile_2000 is a counter if tile_1000 also exists."""
    numbers, counter_offsets = {}, defaultdict[str, set[int]](set)
    for text in set(texts):
        matches = re.finditer(r"(?<![^\W_])\d{4}(?![^\W_])", text)
        numbers[text] = {match.start(): int(match[0]) for match in matches}
        counter_offsets[_mask_digits(text)] |= {
            offset for offset, value in numbers[text].items() if not _is_plausible_year(value)
        }
    years = {}
    for text, values in numbers.items():
        excluded_offsets = counter_offsets[_mask_digits(text)]
        candidates = {value for offset, value in values.items() if offset not in excluded_offsets}
        years[text] = candidates.pop() if len(candidates) == 1 else None
    return years


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _is_plausible_year(number: int) -> bool:
    return _FIRST_YEAR <= number <= dt.datetime.now(dt.UTC).year
