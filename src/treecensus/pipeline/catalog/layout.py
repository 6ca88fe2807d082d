"""Path layout and format version of a store."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from treecensus.errors import InputError
from treecensus.io.store import Store

FORMAT_VERSION = 1
VERSION_FIELD = "treecensus:format_version"
ROOT_CATALOG = "catalog.json"
RUNS_DIRECTORY = "runs"
# Holds a run's validations and estimates, which are added later and never superseded.
SURVEY_COLLECTION = "survey"
SUMMARY = "summarize"
# Stored with a step's output files: the catalog entry from which their items are built.
RECORD_FILENAME = "output.json"
# A run name is also a valid Kubernetes label and a portable directory name.
NAME_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$"


@dataclass(frozen=True)
class RunPaths:
    name: str

    @property
    def directory(self) -> str:
        return f"{RUNS_DIRECTORY}/{self.name}"

    @property
    def pointer_path(self) -> str:
        """Path of the file that identifies the current plan. Earlier plans are retained."""
        return f"{self.directory}/run.json"

    def get_plan_directory(self, key: str) -> str:
        return f"{self.directory}/plans/{key}"

    def get_failures_directory(self, key: str) -> str:
        return f"{self.get_plan_directory(key)}/failures"

    def get_collection_path(self, part: str | None = None) -> str:
        return "/".join(filter(None, (self.directory, part, "collection.json")))

    def get_collection_id(self, part: str) -> str:
        # Run names cannot contain a colon, so collection IDs are unique.
        return f"{self.name}:{part}"

    def get_part_directory(self, part: str) -> str:
        return f"{self.directory}/{part}"

    def get_item_path(self, part: str, item_id: str) -> str:
        return f"{self.get_part_directory(part)}/{item_id}.json"

    def get_item_paths(self, ids_by_part: Mapping[str, Iterable[str]]) -> set[str]:
        return {self.get_item_path(part, i) for part, ids in ids_by_part.items() for i in ids}


def get_data_directory(*names: str | None) -> str:
    """Return an output directory; outputs are stored by cache key, so that runs share them."""
    return "/".join(["data", *filter(None, names)])


def read_json(store: Store, path: str) -> dict[str, Any]:
    """Read a JSON object; return {} if it is missing or corrupt, so that it is rewritten."""
    try:
        document = json.loads(store.read(path) or "{}")
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def list_item_ids(store: Store, run: RunPaths, part: str) -> list[str]:
    """Return the IDs of all items in the directory of `part`, including superseded ones."""
    names = store.list_sizes(run.get_part_directory(part)).keys() - {"collection.json"}
    return sorted(name[:-5] for name in names if name.endswith(".json") and name[0] != ".")


def check_store_format(store: Store) -> None:
    """Reject a store with a newer format, or a foreign catalog that would be overwritten."""
    content = store.read(ROOT_CATALOG)
    if content is None:
        return
    try:
        version = int(json.loads(content)[VERSION_FIELD])
    except ValueError, KeyError, TypeError:
        raise InputError(
            f"{store.get_href(ROOT_CATALOG)} was not written by treecensus, or is corrupt. Use "
            "another store, or, if it is a corrupt treecensus catalog, delete it and run "
            "`treecensus verify --repair` to rebuild it."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{store.url} has store format {version}, but this treecensus version supports up to "
            f"{FORMAT_VERSION}. Upgrade treecensus."
        )
