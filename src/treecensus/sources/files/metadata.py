"""The part of a raster's metadata that results depend on, without the statistics that a GIS adds.

GDAL keeps both in a VRT's own document, and for other formats in a PAM sidecar, `NAME.aux.xml`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from treecensus.errors import StorageError
from treecensus.io.raster.reader import RasterAddress, RasterPool
from treecensus.io.store import compute_cache_key, is_local, read_input
from treecensus.sources.files.dates import parse_acquisition_date
from treecensus.sources.headers import normalize_crs

# No pixel depends on these. `_read_properties` has the tags of `Metadata` that are used.
_IGNORED_ELEMENTS = {"Metadata", "Histograms", "GDALRasterAttributeTable", "SourceProperties"}
_OVERVIEW_ELEMENTS = {"Overview", "OverviewList"}
_PAM_CONTAINERS = {"PAMDataset", "PAMRasterBand", "Subdataset"}


def hash_vrt(href: str, document: Element, *, uses_overviews: bool) -> str:
    """Hash GDAL's serialization of the VRT, which stays the same when GDAL rewrites the file."""

    def read_document(file: DatasetReader) -> tuple[Element, list[Any]]:
        # The path of a remote source has a prefix that is unique to this open file.
        text = re.sub(r"/vsiriopener_\w+/", "", file.tags(ns="xml:VRT")["xml:VRT"])
        return fromstring(text), _read_properties(file)

    properties: list[Any] = []
    address = RasterAddress(href, sidecars=True, georeferenced=True)
    with RasterPool() as pool, suppress(StorageError):  # Reading its pixels reports the error.
        document, properties = pool.apply(address, read_document)
    overview_tags = () if uses_overviews else _OVERVIEW_ELEMENTS
    _remove_elements(document, {"SRS", *_IGNORED_ELEMENTS, *overview_tags})
    return compute_cache_key(_flatten_xml(document), properties)


def hash_pam(href: str, sidecar: str) -> str | None:
    """Hash the properties of `href`; return None if its PAM `sidecar` does not change them."""
    with suppress(ParseError):
        document = fromstring(_read_sidecar(sidecar) if sidecar.endswith(".xml") else "")
        tags = _select_tags({tag.get("key", ""): tag.text or "" for tag in document.iter("MDI")})
        _remove_elements(document, _IGNORED_ELEMENTS)
        if not tags and {node.tag for node in document.iter()} <= _PAM_CONTAINERS:
            return None
        if document.find("Subdataset") is not None:  # Opening `href` gives only their container.
            return compute_cache_key(_flatten_xml(document), tags)
    # Beside statistics, GDAL and ArcGIS copy the file's own band descriptions and CRS into it.
    address = RasterAddress(href, sidecars=True, georeferenced=True)
    with RasterPool() as pool:
        digest = compute_cache_key(pool.apply(address, _read_properties))
        embedded_properties = pool.apply(address._replace(reads_pam=False), _read_properties)
    return None if digest == compute_cache_key(embedded_properties) else digest


def _read_properties(file: DatasetReader) -> list[Any]:
    bands = zip(file.indexes, file.colorinterp, strict=True)
    return [
        normalize_crs(file.crs) if file.crs else None,
        tuple(file.transform),
        file.descriptions,
        [colour.name for colour in file.colorinterp],
        [file.colormap(index) for index, colour in bands if colour is ColorInterp.palette],
        file.nodatavals,
        file.scales,
        file.offsets,
        _select_tags(file.tags()),
    ]


def _select_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Return the acquisition date, GDAL's per-dataset nodata, and the `TREECENSUS_` tags."""
    tags = {name.upper(): value for name, value in tags.items()}
    prefixes = "NODATA_VALUES", "TREECENSUS_"
    selected_tags = {name: value for name, value in tags.items() if name.startswith(prefixes)}
    date = parse_acquisition_date("", tags)
    return selected_tags | ({"DATE": date.isoformat()} if date else {})


def _remove_elements(document: Element, tags: set[str]) -> None:
    for parent in [node for node in document.iter() if len(node)]:
        parent[:] = [child for child in parent if child.tag not in tags]


def _flatten_xml(document: Element) -> list[Any]:
    """List the nodes without indentation, several times faster than `ElementTree.canonicalize`."""
    return [
        (node.tag, node.attrib, (node.text or "").strip(), len(node)) for node in document.iter()
    ]


def _read_sidecar(url: str) -> bytes:
    # fsspec takes most of the time for the thousands of local sidecars under a VRT.
    with suppress(OSError):
        if is_local(url):
            return Path(url).read_bytes()
    return read_input(url, "sidecar")
