"""Satellite scenes from STAC items: Sentinel-2, Landsat, or any collection of reflectance."""

import datetime as dt
from collections.abc import Sequence
from functools import partial

import numpy as np
import pystac
import shapely
from rasterio.io import DatasetReader

from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.scoring import SceneQuality
from treecensus.io.raster.reader import RasterPool
from treecensus.sources.config import StacCollectionConfig
from treecensus.sources.headers import read_georeference
from treecensus.sources.input_spec import normalize_band_name
from treecensus.sources.reflectance import CloudMask, MaskKind, ReflectanceAssets, ReflectanceBand
from treecensus.sources.scene import AccessMode, Scene, build_address
from treecensus.sources.stac.client import StacItemDict
from treecensus.sources.stac.scenes import (
    compute_item_identity,
    get_self_href,
    get_timestamp,
    resolve_asset_href,
)

MASK_ASSETS: dict[str, MaskKind] = {
    "scl": "scl",
    "scl_20m": "scl",
    "qa_pixel": "qa_pixel",
    "fmask": "fmask",
    "udm2": "udm2",
    "ortho_udm2": "udm2",
}
# Sentinel-2 adds this to its values from processing baseline 04.00 on.
_S2_DN_OFFSET, _S2_GAIN = 1000, 1e-4


def get_item_date(item: StacItemDict) -> dt.date:
    return pystac.utils.str_to_datetime(get_timestamp(item["properties"])).date()


def parse_item_quality(item: StacItemDict) -> SceneQuality:
    properties = item["properties"]

    def get_fraction(*names: str) -> float:
        values = (properties[name] for name in names if properties.get(name) is not None)
        return float(next((value for value in values if value >= 0), 0)) / 100

    return SceneQuality(
        cloud=get_fraction("landsat:cloud_cover_land", "eo:cloud_cover"),
        shadow=get_fraction("s2:cloud_shadow_percentage"),
        snow=get_fraction("s2:snow_ice_percentage", "eo:snow_cover"),
        instrument=(properties.get("instruments") or [""])[0],
        is_standard=properties.get("pl:quality_category") != "test",
        has_ground_control=properties.get("landsat:collection_category") != "T2",
    )


def build_reflectance_scene(
    item: StacItemDict,
    bands: Sequence[str],
    options: StacCollectionConfig,
    is_signed: bool,
    pool: RasterPool,
) -> Scene:
    """Build a scene, georeferenced from the item's files since its metadata can be wrong."""
    assets = {name: _find_band_asset(item, name, options) for name in bands}
    properties = item["properties"] | assets[bands[0]][0]
    access = _resolve_access(properties, options, is_signed)

    def resolve_href(asset: StacItemDict) -> str:
        return resolve_asset_href(asset, item, access)

    def resolve_georeference(dataset: DatasetReader) -> tuple[PixelGrid, PixelWindow]:
        if dataset.crs is None and "proj:transform" in properties and "proj:shape" in properties:
            return _parse_item_georeference(properties, dataset.shape)
        return read_georeference(dataset, resolve_href(properties))

    address = build_address(resolve_href(properties), access)._replace(georeferenced=True)
    grid, extent = pool.apply(address, resolve_georeference)
    dn_offset = None
    if options.offset is None and "s2:processing_baseline" in properties:
        darkest_asset, darkest_number = assets.get("red") or assets[bands[0]]
        address = build_address(resolve_href(darkest_asset), access)
        detect_offset = partial(_detect_sentinel_offset, properties, number=darkest_number)
        dn_offset = pool.apply(address, detect_offset)
    band_files = {}
    for name, (asset, number) in assets.items():
        gain, offset = _resolve_gain_offset(item, asset, number, options)
        offset = offset if dn_offset is None else -dn_offset * gain
        band_files[name] = ReflectanceBand(
            href=resolve_href(asset), number=number, gain=gain, offset=offset
        )
    mask = None
    if mask_asset := _find_mask_asset(item, options):
        href, kind = resolve_href(mask_asset[0]), mask_asset[1]
        mask = CloudMask(href=href, kind=kind, clear_values=options.clear_values or ())
    return Scene.from_reflectance(
        ReflectanceAssets(bands=band_files, mask=mask, quality=parse_item_quality(item)),
        grid,
        extent,
        item.get("geometry") and shapely.geometry.shape(item["geometry"]),
        name=item["id"],
        identity=compute_item_identity(item, properties),
        access=access,
        date=get_item_date(item),
        origin=get_self_href(item),
    )


def _merge_band_metadata(asset: StacItemDict) -> list[StacItemDict]:
    """Merge per-band fields from `eo:bands`, `raster:bands` and STAC 1.1 `bands`."""
    band_lists = [asset.get(key) or [] for key in ("eo:bands", "raster:bands", "bands")]
    bands: list[StacItemDict] = [{} for _ in range(max(map(len, band_lists)))]
    for fields in band_lists:
        for band, extra_fields in zip(bands, fields, strict=False):
            band |= extra_fields
    return [{key.rpartition(":")[2]: value for key, value in band.items()} for band in bands]


def _find_band_asset(
    item: StacItemDict, name: str, options: StacCollectionConfig
) -> tuple[StacItemDict, int]:
    """Return the asset that contains the band `name`, and its 1-based band number."""
    candidates = []
    for key, asset in item["assets"].items():
        bands = _merge_band_metadata(asset)
        labels = [band.get("common_name") or band.get("name") for band in bands]
        names = [normalize_band_name(label) for label in labels]
        is_preview = {"visual", "thumbnail", "overview"} & {key, *asset.get("roles", ())}
        if options.assets.get(name, key) != key or (is_preview and name not in options.assets):
            continue
        if name in names or name == normalize_band_name(key) or name in options.assets:
            number = names.index(name) + 1 if name in names else 1
            # Sentinel-2's `nir08` is coarser than its `nir`, and JPEG 2000 is slow.
            rank = "jp2" in asset.get("type", ""), name not in (key, *labels), "_sr" not in key
            candidates.append(((*rank, asset.get("gsd", 0)), asset, number))
    if not candidates:
        raise InputError(
            f"The item {item['id']} has no {name} band among its assets "
            f"({', '.join(item['assets'])}). Set its asset key in `stac.assets`."
        )
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _find_mask_asset(
    item: StacItemDict, options: StacCollectionConfig
) -> tuple[StacItemDict, MaskKind] | None:
    if options.mask == "none":
        return None
    for key, asset in item["assets"].items():
        kind = "values" if options.clear_values else MASK_ASSETS.get(key.lower())
        if kind and (key == options.mask if options.mask else key.lower() in MASK_ASSETS):
            return asset, kind
    raise InputError(
        f"The item {item['id']} has no recognized cloud mask among its assets "
        f"({', '.join(item['assets'])}). Set `stac.mask` and `stac.clear_values`, or `stac.mask: "
        "none` if the imagery has no clouds."
    )


def _resolve_gain_offset(
    item: StacItemDict, asset: StacItemDict, number: int, options: StacCollectionConfig
) -> tuple[float, float]:
    band_fields = {key.removeprefix("raster:"): value for key, value in asset.items()}
    band_fields |= dict(enumerate(_merge_band_metadata(asset), start=1)).get(number, {})
    is_sentinel = "s2:processing_baseline" in item["properties"]
    gain = options.gain or band_fields.get("scale") or (is_sentinel and _S2_GAIN)
    if not gain:
        raise InputError(
            f"The item {item['id']} has no reflectance scale factor. Set `stac.gain`, such as "
            "0.0001, and `stac.offset` if needed."
        )
    return gain, band_fields.get("offset", 0) if options.offset is None else options.offset


def _detect_sentinel_offset(properties: StacItemDict, dataset: DatasetReader, number: int) -> int:
    """Detect the offset left in the pixels, from a sample first since catalogs are unreliable."""
    if float(properties["s2:processing_baseline"]) < 4:
        return 0
    sample = dataset.read(number, out_shape=(min(dataset.height, 256), min(dataset.width, 256)))
    is_dark = sample[sample > 0] < 0.8 * _S2_DN_OFFSET
    if np.count_nonzero(is_dark) > 0.01 * is_dark.size:
        return 0
    return 0 if properties.get("earthsearch:boa_offset_applied") else _S2_DN_OFFSET


def _parse_item_georeference(
    properties: StacItemDict, shape: tuple[int, int]
) -> tuple[PixelGrid, PixelWindow]:
    """Scale the item's `proj:` georeference to a file of `shape` that has none."""
    epsg_crs = f"EPSG:{properties.get('proj:epsg')}"
    crs = properties.get("proj:code") or properties.get("proj:wkt2") or epsg_crs
    a, b, x, d, e, y = properties["proj:transform"][:6]
    y_scale, x_scale = np.divide(properties["proj:shape"], shape).tolist()
    coefficients = a * x_scale, b * y_scale, float(x), d * x_scale, e * y_scale, float(y)
    return PixelGrid(crs, coefficients), PixelWindow(0, 0, *shape[::-1])


def _resolve_access(
    properties: StacItemDict, options: StacCollectionConfig, is_signed: bool
) -> AccessMode:
    if not (href := properties["href"]).startswith("s3://"):
        return "signed" if is_signed else "open"
    is_requester_pays = properties.get("storage:requester_pays") or href.startswith(
        "s3://usgs-landsat"
    )
    if is_requester_pays and not options.requester_pays:
        raise InputError(
            f"{href} is in a requester-pays bucket, so reading it is billed to your "
            "AWS account. Set `requester_pays: true` to accept the charges, or use the free "
            "Planetary Computer."
        )
    return "requester-pays" if options.requester_pays else "open"
