"""The `change.json` manifest of a comparison's output directory."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from treecensus.analysis.change.config import ChangeConfig
from treecensus.errors import InputError
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store import Store
from treecensus.io.store.outputs import OutputWriter
from treecensus.pipeline.completeness import Completeness

FORMAT_VERSION = 1
MANIFEST_FILENAME = "change.json"


class ComparedRun(BaseModel):
    name: str
    store: str
    year: int | None
    model: str
    map_version: str
    missing_tiles: list[str]


class ChangeResult(BaseModel):
    """A comparison, with a whole-area row per run in `series` and per interval in `changes`."""

    format_version: int = FORMAT_VERSION
    product: str
    crs: str
    # Cell windows that enclose all raster data, so that readers can skip empty regions.
    boxes: list[PixelWindow]
    runs: list[ComparedRun]
    settings: ChangeConfig
    series: list[dict[str, Any]]
    changes: list[dict[str, Any]]
    files: list[Annotated[str, Field(pattern=r"^[a-z-]+\.[a-z]+$")]]
    # Set only if a run is partial, like the corresponding tags in `files`.
    run_state: str | None = Field(None, exclude_if=lambda value: value is None)
    observed_ha: float | None = Field(None, exclude_if=lambda value: value is None)

    def list_partial_runs(self) -> list[Completeness]:
        observed_ha = {row["run"]: row["observed_ha"] for row in self.series}
        return [
            Completeness(run.name, True, run.missing_tiles, observed_ha[run.name])
            for run in self.runs
            if run.missing_tiles
        ]

    @classmethod
    def read(cls, directory: Store) -> Self:
        try:
            result = cls.model_validate_json(directory.read(MANIFEST_FILENAME) or "")
        except ValidationError:
            raise InputError(
                f"{directory.url} is not an output directory of this version of `treecensus "
                f"change`: {MANIFEST_FILENAME} is missing or invalid."
            ) from None
        if result.format_version > FORMAT_VERSION:
            raise InputError(
                f"{directory.get_href(MANIFEST_FILENAME)} has a newer format (version "
                f"{result.format_version}; supported up to {FORMAT_VERSION}). Upgrade treecensus."
            )
        return result

    def save(
        self,
        source_directory: Path,
        directory: Store,
        writer: OutputWriter,
        *,
        previous_files: list[str],
    ) -> None:
        """Upload `files`, first removing stale `previous_files` of an earlier comparison."""
        obsolete = [name for name in previous_files if name not in self.files]
        writer.check(map(directory.get_href, [MANIFEST_FILENAME, *obsolete, *self.files]))
        for name in (*obsolete, MANIFEST_FILENAME):
            writer.remove(directory.get_href(name))
        for name in self.files:
            writer.write_file(directory.get_href(name), source_directory / name)
        writer.write_bytes(
            directory.get_href(MANIFEST_FILENAME), self.model_dump_json(indent=1).encode()
        )


def list_replaceable_files(directory: Store) -> list[str]:
    """List the file names of a previous comparison in `directory`."""
    with suppress(InputError):
        return ChangeResult.read(directory).files
    return []
