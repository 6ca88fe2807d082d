"""Satellite scenes in a directory, as delivered by Planet, the USGS or a static STAC catalog."""

import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from xml.etree import ElementTree

import shapely

from treecensus.errors import InputError, StorageError
from treecensus.geo.mosaic.scoring import SceneQuality
from treecensus.io.raster.reader import RasterAddress, RasterPool
from treecensus.io.store import compute_cache_key, read_input
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.config import StacCollectionConfig
from treecensus.sources.files.dates import parse_acquisition_date
from treecensus.sources.files.identity import find_member, identify_files
from treecensus.sources.files.listing import SourceFile, list_files, make_read_error
from treecensus.sources.headers import read_georeference
from treecensus.sources.input_spec import InputSpec, select_bands
from treecensus.sources.reflectance import CloudMask, ReflectanceAssets, ReflectanceBand
from treecensus.sources.scene import Scene

log = logging.getLogger(__name__)
SceneLoader = Callable[[RasterPool], Scene]
# By directory and lowercase file name.
_FilesByPath = dict[tuple[str, str], SourceFile]
_PLANET_FILE_PATTERN = re.compile(r"(.+)_3b_analyticms(_sr)?(_8b)?(_harmonized)?(_[a-z_]+)?\.tiff?")
_PLANET_BANDS = {
    4: ("blue", "green", "red", "nir"),
    8: ("coastal", "blue", "green1", "green", "yellow", "red", "rededge", "nir"),
}
_LANDSAT_QA_PATTERN = re.compile(r"(l[ceot]0(\d)_l2s[pr]_\w+)_qa_pixel\.tiff?")
_MASK_FILE_PATTERN = re.compile(r"(^|[\W_])(scl|qa_pixel|fmask)([\W_]|$)")


def is_planet_scene(file: SourceFile) -> bool:
    match = _PLANET_FILE_PATTERN.fullmatch(file.name.lower())
    return bool(match and "udm" not in (match[5] or ""))


def read_delivered_scenes(
    files: Sequence[SourceFile], input_spec: InputSpec, options: StacCollectionConfig | None = None
) -> list[Scene]:
    """Read the satellite scenes among `files`; return [] if they are plain imagery."""
    sibling_files = files
    if len(files) == 1 and is_planet_scene(files[0]):  # Its mask and metadata are sibling files.
        sibling_files = list_files(files[0].directory, "imagery", recursive=False)
    files_by_path = {(file.directory, file.name.lower()): file for file in sibling_files}
    loaders = [
        *_iter_planet_loaders(files, files_by_path, input_spec),
        *_iter_landsat_loaders(files_by_path, input_spec),
    ]
    options = options or StacCollectionConfig()
    mask_matches = (_MASK_FILE_PATTERN.search(name) for _, name in files_by_path)
    if not loaders and (options != StacCollectionConfig() or any(mask_matches)):
        loaders = list(_iter_stac_loaders(files_by_path, input_spec, options))
    with RasterPool() as pool:
        try:
            return list(prefetch_map(lambda load_scene: load_scene(pool), loaders, REQUEST_THREADS))
        except StorageError as error:
            raise make_read_error(files[0].href, error) from None


def parse_planet_quality(properties: dict[str, Any]) -> SceneQuality:
    """Parse a Planet item's `properties`; UDM2 fields are absent before August 2018."""

    def sum_fractions(*names: str) -> float:
        return float(sum(properties.get(f"{name}_percent") or 0 for name in names)) / 100

    has_udm2 = properties.get("cloud_percent") is not None
    return SceneQuality(
        cloud=sum_fractions("cloud") if has_udm2 else properties.get("cloud_cover") or 0,
        haze=sum_fractions("light_haze", "heavy_haze"),
        shadow=sum_fractions("shadow"),
        snow=sum_fractions("snow_ice"),
        confidence=sum_fractions("clear_confidence") if has_udm2 else 0.5,
        instrument=properties.get("instrument") or "",
        is_standard=properties.get("quality_category") != "test",
        has_ground_control=properties.get("ground_control") is not False,
    )


def _iter_planet_loaders(
    files: Sequence[SourceFile],
    files_by_path: _FilesByPath,
    input_spec: InputSpec,
) -> Iterator[SceneLoader]:
    for file in filter(is_planet_scene, files):
        match = _PLANET_FILE_PATTERN.fullmatch(name := file.name.lower())
        assert match
        if match[2] or (file.directory, name.replace("ms", "ms_sr", 1)) not in files_by_path:
            yield partial(_load_planet_scene, file, match, files_by_path, input_spec)


def _load_planet_scene(
    file: SourceFile,
    match: re.Match[str],
    files_by_path: _FilesByPath,
    input_spec: InputSpec,
    pool: RasterPool,
) -> Scene:
    item_id, is_surface, band_suffix, _, tool_suffix = match.groups("")

    def find_sidecar(suffix: str) -> SourceFile | None:
        return files_by_path.get((file.directory, f"{item_id}_{suffix}"))

    def read_layout(raster_file: SourceFile) -> tuple[Any, Any, int]:
        address = RasterAddress(raster_file.href, georeferenced=True)
        return pool.apply(
            address, lambda raster: (*read_georeference(raster, raster_file.href), raster.count)
        )

    grid, extent, band_count = read_layout(file)
    band_names = _PLANET_BANDS.get(band_count, [None] * band_count)
    band_numbers = select_bands(band_names, input_spec, file.href)
    xml_file = find_sidecar(f"3b_analyticms{band_suffix}_metadata{tool_suffix}.xml")
    gains = [1e-4] * band_count if is_surface else _read_radiance_gains(file, xml_file, band_count)
    udm2_file = find_sidecar(f"3b_udm2{tool_suffix}.tif") or find_sidecar(
        f"3b_udm2{tool_suffix}.tiff"
    )
    mask_file = udm2_file or find_sidecar(f"3b_analyticms_dn_udm{tool_suffix}.tif")
    mask = (
        CloudMask(href=mask_file.href, kind="udm2" if udm2_file else "udm") if mask_file else None
    )
    if mask_file is None:
        log.warning(
            "%s has no UDM2 file in its directory, so its clouds will not be masked", file.name
        )
    elif read_layout(mask_file)[:2] != (grid, extent):
        raise InputError(f"{mask_file.href} does not cover the same pixels as {file.name}.")
    json_file = find_sidecar("metadata.json")
    metadata = _read_json(json_file) if json_file else {}
    properties = metadata.get("properties") or {}
    bands = {
        name: ReflectanceBand(href=file.href, number=number, gain=gains[number - 1])
        for name, number in band_numbers.items()
    }
    # Without a mask, clouds may be anywhere, so the scene gets the lowest priority.
    quality = parse_planet_quality(properties)
    quality = quality if mask else quality._replace(is_standard=False)
    if not (date := parse_acquisition_date(item_id, {"DATE": properties.get("acquired", "")})):
        raise InputError(
            f"{file.href} has no acquisition date in its file name or in a _metadata.json file."
        )
    members = [mask_file] if mask_file else []
    return Scene.from_reflectance(
        ReflectanceAssets(bands=bands, mask=mask, quality=quality),
        grid,
        extent,
        metadata.get("geometry") and shapely.geometry.shape(metadata["geometry"]),
        name=file.name[: len(item_id)],
        identity=identify_files(file, members),
        members=tuple(member.href for member in members),
        date=date,
        modified=file.modified,
    )


def _read_radiance_gains(
    file: SourceFile, xml_file: SourceFile | None, band_count: int
) -> list[float]:
    """Read the radiance to TOA reflectance gains; matching then corrects most of the haze."""
    try:
        content = read_input(xml_file.href, "metadata") if xml_file else "<none/>"
        root = ElementTree.fromstring(content)
        gains = [float(node.text or "") for node in root.iterfind(".//{*}reflectanceCoefficient")]
    except ElementTree.ParseError, ValueError:
        gains = []
    if len(gains) != band_count:
        raise InputError(
            f"{file.href} contains radiance, but no _metadata.xml in its directory provides the "
            "reflectance coefficients. Add that file, or order the bundle analytic_sr_udm2."
        )
    return gains


def _iter_landsat_loaders(
    files_by_path: _FilesByPath, input_spec: InputSpec
) -> Iterator[SceneLoader]:
    def load_scene(mask_file: SourceFile, scene_id: str, satellite: int, pool: RasterPool) -> Scene:
        # From Landsat 8 on, a coastal band comes first.
        names = ("coastal",) * (satellite >= 8) + _PLANET_BANDS[4]
        files = {}
        for name, number in select_bands(names, input_spec, mask_file.href).items():
            path = mask_file.directory, mask_file.name.lower().replace("qa_pixel", f"sr_b{number}")
            if path not in files_by_path:
                raise InputError(
                    f"The {name} band, SR_B{number}, is missing from the directory of "
                    f"{mask_file.href}."
                )
            files[name] = files_by_path[path]
        first_file, *other_files = files.values()
        members = [*other_files, mask_file]
        bands = {
            name: ReflectanceBand(href=file.href, gain=2.75e-5, offset=-0.2)
            for name, file in files.items()
        }
        mask = CloudMask(href=mask_file.href, kind="qa_pixel")
        quality = SceneQuality(instrument="etm+" if satellite == 7 else "")
        address = RasterAddress(first_file.href, georeferenced=True)
        return Scene.from_reflectance(
            ReflectanceAssets(bands=bands, mask=mask, quality=quality),
            *pool.apply(address, partial(read_georeference, href=first_file.href)),
            None,
            name=scene_id.upper(),
            identity=identify_files(first_file, members),
            members=tuple(member.href for member in members),
            date=parse_acquisition_date(scene_id, {}),
            modified=first_file.modified,
        )

    for (_, name), file in files_by_path.items():
        if match := _LANDSAT_QA_PATTERN.fullmatch(name):
            yield partial(load_scene, file, match[1], int(match[2]))


def _iter_stac_loaders(
    files_by_path: _FilesByPath,
    input_spec: InputSpec,
    options: StacCollectionConfig,
) -> Iterator[SceneLoader]:
    from treecensus.sources.stac.items import build_reflectance_scene

    def load_scene(file: SourceFile, item: dict[str, Any], pool: RasterPool) -> Scene:
        identities, local_hrefs = [], set()
        for asset in item["assets"].values():
            # The assets of a downloaded item may still point to their remote origin.
            name = posixpath.basename(asset["href"].partition("?")[0]).lower()
            if local_file := files_by_path.get((file.directory, name)):
                asset["href"] = local_file.href
                identities.append(local_file.compute_identity())
                local_hrefs.add(local_file.href)
            elif "://" not in asset["href"]:
                scheme, separator, directory = file.directory.rpartition("://")
                path = posixpath.normpath(posixpath.join(directory, asset["href"]))
                asset["href"] = f"{scheme}{separator}{path}"
        scene = build_reflectance_scene(item, input_spec.bands, options, False, pool)
        assert scene.reflectance
        bands, mask = scene.reflectance.bands.values(), scene.reflectance.mask
        hrefs = {band.href for band in bands} | ({mask.href} if mask else set())
        # Assets at a provider are identified by the item, as those of a STAC API are.
        origin = file.href.rpartition("://")[0]
        other_hrefs = (href for href in hrefs - local_hrefs if href.rpartition("://")[0] == origin)
        members = map(find_member, sorted(other_hrefs))
        identities += [member.compute_identity() for member in members if member.info]
        identity = compute_cache_key(file.compute_identity(), identities)
        return scene.model_copy(update={"identity": identity})

    json_files = [file for (_, name), file in files_by_path.items() if name.endswith(".json")]
    documents = prefetch_map(_read_json, json_files, REQUEST_THREADS)
    for file, document in zip(json_files, documents, strict=True):
        if document.get("type") == "Feature" and "stac_version" in document:
            yield partial(load_scene, file, document)


def _read_json(file: SourceFile) -> dict[str, Any]:
    try:
        document = json.loads(read_input(file.href, "metadata"))
    except ValueError as error:
        raise InputError(f"{file.href} is not valid JSON: {error}") from None
    return document if isinstance(document, dict) else {}
