"""Scenes from a file or directory, local or in object storage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any

from treecensus.errors import InputError, StorageError
from treecensus.io.raster.reader import RasterAddress, RasterPool
from treecensus.io.store import (
    Store,
    is_local,
    resolve_filesystem,
    retry_storage_call,
    to_absolute_url,
)
from treecensus.runtime import REQUEST_THREADS, count_usable_cores, prefetch_map
from treecensus.sources.config import SatelliteImageryConfig, StacCollectionConfig
from treecensus.sources.files.aliases import get_alias_key, read_aliases
from treecensus.sources.files.bands import infer_band_names, resolve_scale
from treecensus.sources.files.dates import infer_years, parse_acquisition_date
from treecensus.sources.files.deliveries import read_delivered_scenes
from treecensus.sources.files.identity import (
    DirectoryIndex,
    find_member,
    identify_files,
    identify_raster,
    list_source_files,
)
from treecensus.sources.files.listing import (
    RASTER_SUFFIXES,
    SourceFile,
    list_files,
    make_read_error,
)
from treecensus.sources.headers import RasterHeader, read_header
from treecensus.sources.input_spec import InputSpec, check_pixel_size, select_bands
from treecensus.sources.scene import Scene

# Tags reflectance mosaics written by treecensus, to distinguish them from 8-bit aerial imagery.
VALUES_TAG = "TREECENSUS_VALUES"
_MAX_CACHED_STRIP_PX = 12_288
# These formats refer to no other raster, so their directories need not be listed.
_SELF_CONTAINED_SUFFIXES = (".tif", ".tiff", ".jp2")


def read_imagery_scenes(
    source: str,
    input_spec: InputSpec,
    bands: Sequence[str] | None = None,
    scale: float | None = None,
    stac_config: StacCollectionConfig | None = None,
) -> list[Scene]:
    """Read the scenes under `source`, and validate each against `input_spec`."""

    def get_scene_fields(href: str, header: RasterHeader) -> dict[str, Any]:
        check_pixel_size(header.grid, header.extent, input_spec, href)
        names, error_hint = infer_band_names(header, bands, href)
        band_numbers = select_bands(names, input_spec, href, error_hint)
        sample = header.sample[[number - 1 for number in band_numbers.values()]]
        file_scale = resolve_scale(sample[sample != header.nodata], scale, href)
        return {
            "bands": band_numbers,
            "is_reflectance": header.tags.get(VALUES_TAG) == "reflectance" or file_scale != 255,
            "alpha_band": names.index("alpha") + 1 if "alpha" in names else None,
            "scale": file_scale,
        }

    files = list_files(source, "imagery")
    # With `scale`, the files are read as plain imagery, unless that would ignore UDM2 masks.
    is_plain = scale is not None and not any("_udm2" in file.name.lower() for file in files)
    if not is_plain and (scenes := read_delivered_scenes(files, input_spec, stac_config)):
        for scene in () if input_spec.accepts_any_resolution else scenes:
            check_pixel_size(scene.lattice, scene.extent, input_spec, scene.href)
        return scenes
    is_single_file = files[0].href == to_absolute_url(source)
    files = [
        file for file in files if is_single_file or file.name.lower().endswith(RASTER_SUFFIXES)
    ]
    scenes = _read_files(files, get_scene_fields)
    if all(scene.fault for scene in scenes):
        raise make_read_error(source, scenes[0].fault)
    return scenes


def read_scenes(
    source: str, description: str, get_scene_fields: Callable[[str, RasterHeader], dict[str, Any]]
) -> list[Scene]:
    """Read one scene per raster under `source`; raise if any is corrupt."""
    scenes = _read_files(list_files(source, description, RASTER_SUFFIXES), get_scene_fields)
    check_scenes_unchanged(scene for scene in scenes if scene.fault)
    return scenes


def _read_files(
    files: Sequence[SourceFile], get_scene_fields: Callable[[str, RasterHeader], dict[str, Any]]
) -> list[Scene]:
    """Read one scene per file; `get_scene_fields` returns the caller-specific fields.

    A file with corrupt pixels is still georeferenced, so only the tiles that read it fail.
    """

    years = dict(zip(hrefs := [file.href for file in files], infer_years(hrefs), strict=True))
    directories = DirectoryIndex()

    def read_scene(file: SourceFile) -> Scene:
        href = file.href
        address = RasterAddress(href, sidecars=file.may_have_sidecars, georeferenced=True)
        header_reader = partial(read_header, href=href, size_bytes=file.info["size"])
        read_error = None
        try:
            header = pool.apply(address, header_reader)
        except StorageError as error:
            read_error = str(error)
            try:
                header = pool.apply(address, partial(header_reader, with_sample=False))
            except StorageError:
                raise make_read_error(href, read_error) from None
        name = PurePosixPath(href).stem
        source = identify_raster(file, header.driver, header.member_files, directories)
        date = parse_acquisition_date(name, header.tags)
        return Scene(
            name=name,
            href=href,
            lattice=header.grid,
            extent=header.extent,
            patches=header.data_windows,
            is_striped=header.block_width_px > _MAX_CACHED_STRIP_PX,
            date=date,
            year=date.year if date else years[href],
            **source._replace(fault=source.fault or read_error).get_scene_fields(href),
            **get_scene_fields(href, header),
        )

    thread_count = count_usable_cores() if is_local(files[0].href) else REQUEST_THREADS
    with RasterPool() as pool:
        return list(prefetch_map(read_scene, files, thread_count))


def check_scenes_unchanged(scenes: Iterable[Scene], store: Store | None = None) -> None:
    """Raise if a file is corrupt or differs from the planned identity, which results record.

    `store` has the aliases of scenes that were planned with a legacy identity.
    """
    directories = DirectoryIndex()
    get_aliases = cache(lambda: read_aliases(store) if store else {})

    def is_unchanged(scene: Scene, file: SourceFile) -> bool:
        # Without `members`, no sidecar is read.
        if not scene.members and file.compute_identity() == scene.identity:
            return True
        if scene.reflectance:
            current = identify_files(file, map(find_member, scene.members))
            return scene.identity in (current, file.compute_identity(scene.members))
        address = RasterAddress(scene.href, sidecars=True, georeferenced=True)
        with RasterPool() as pool:
            driver, gdal_files = pool.apply(address, lambda raster: (raster.driver, raster.files))
        source = identify_raster(file, driver, gdal_files, directories)
        if scene.identity in (source.identity, source.legacy.identity):
            return True
        alias = get_aliases().get(get_alias_key(scene.href, source.identity))
        return alias is not None and alias.identity == scene.identity

    def check_scene(scene: Scene) -> None:
        if scene.fault:
            raise make_read_error(scene.href, scene.fault)
        fs, path = resolve_filesystem(scene.href)
        info = retry_storage_call(lambda: fs.info(path), f"find {scene.href}")
        if not is_unchanged(scene, SourceFile(scene.href, info)):
            raise StorageError(
                f"{scene.href} has changed since the run was planned. Plan it again."
            )

    file_scenes = (scene for scene in scenes if scene.modified or scene.fault)
    list(prefetch_map(check_scene, file_scenes, REQUEST_THREADS))


def list_scene_files(scenes: Iterable[Scene]) -> Iterator[str]:
    """Yield the files of `scenes`, including separate band and mask files and VRT sources."""
    visited: set[str] = set()
    for scene in scenes:
        hrefs = {scene.href}
        if files := scene.reflectance:
            hrefs |= {file.href for file in (*files.bands.values(), files.mask) if file}
        for href in hrefs - visited:
            yield href
            if not href.lower().endswith(_SELF_CONTAINED_SUFFIXES):
                yield from list_source_files(href)
        visited |= hrefs


def read_reference_scenes(options: SatelliteImageryConfig, bands: tuple[str, ...]) -> list[Scene]:
    source = str(options.reference)
    files = list_files(source, "reference")
    if not (scenes := read_delivered_scenes(files, InputSpec(bands, 30), options.landsat)):
        raise InputError(
            f"The reference {source} contains no scenes with cloud masks. Expected Landsat "
            "Collection 2 Level-2 files with their USGS names, or STAC items with their assets."
        )
    return scenes
