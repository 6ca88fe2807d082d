"""Parsing of GDAL's VRT documents, and resolution of their source files."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs
from xml.etree.ElementTree import Element, ParseError, fromstring

from treecensus.errors import StorageError
from treecensus.io.raster.reader import RasterAddress, RasterPool
from treecensus.io.store import Store, is_local, read_input, strip_secrets

_SIGNATURE = "<VRTDataset"
_HEADER_BYTES = 1024
# A remote file with one of these suffixes is not requested to see whether it is a VRT.
_BINARY_SUFFIXES = (".tif", ".tiff", ".jp2", ".img", ".png", ".jpg", ".jpeg")
_FILENAME_TAGS = ("SourceFilename", "SourceDataset", "DEMPath")
_SCHEMES = {"s3": "s3", "gs": "gs", "az": "az", "adls": "abfs"}
# A connection string, an XML description or a virtual file, such as WMS:URL or /vsimem/NAME.
_NON_FILE = re.compile(r"\w\w+:(?!//)|<|/vsi")
# GDAL's dataset names that wrap the name of a file, which is the group `file`.
_WRAPPERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"vrt://(?P<file>[^?]+).*",
        r'\w+:.*?"(?P<file>.+)".*',
        r"(GTIFF_DIR|NITF_IM|DERIVED_SUBDATASET):\w+:(?P<file>.+)",
        r"(NETCDF|HDF5|GPKG):(?P<file>.+?):(//)?[^:]+",
        r"/vsi(zip|tar|7z|rar)/\{(?P<file>.+)\}.*",
        r"/vsi(zip|tar|7z|rar)/(?P<file>.+?\.(zip|kmz|tar|tgz|tar\.gz|7z|rar))(/.*)?",
        r"/vsi(gzip/|subfile/\w+,|(curl|curl_streaming)/)(?P<file>.+)",
    )
]


def read_vrt(href: str) -> Element | None:
    """Parse the existing file `href`; return None if it is not a VRT that GDAL can read."""
    if not _is_vrt(href):
        return None
    with suppress(ParseError):
        return fromstring(read_input(href, "VRT"))
    # GDAL's parser accepts some malformed XML, so parse its serialization instead.
    address = RasterAddress(href, sidecars=True, georeferenced=True)
    with RasterPool() as pool, suppress(StorageError):
        return fromstring(pool.apply(address, lambda file: file.tags(ns="xml:VRT")["xml:VRT"]))
    return None


def _is_vrt(href: str) -> bool:
    header = b""
    if is_local(href):
        with suppress(OSError), open(href, "rb", buffering=0) as file:  # noqa: PTH123
            header = file.read(_HEADER_BYTES)
    elif href.lower().endswith(".vrt"):
        return True
    elif not href.lower().endswith(_BINARY_SUFFIXES):
        store, name = Store.split_url(href)
        header = store.read(name, (0, _HEADER_BYTES)) or b""
    return _SIGNATURE.encode() in header.partition(b"\0")[0]


def list_references(
    vrt: Element | None, href: str, uses_overviews: bool
) -> Iterator[tuple[str, bool]]:
    """Yield the path or URL of each source of `vrt`, and whether its overviews are read.

    `href` is the VRT's location, and `uses_overviews` is true if it is read below full resolution.
    """
    if vrt is None:
        return
    # GDAL resolves relative names against the target of a symbolic link.
    directory = posixpath.dirname(os.path.realpath(href) if is_local(href) else href)
    resolve_directory = cache(lambda path: Path(path).resolve().as_posix())

    @cache
    def resolve_name(name: str, is_relative: bool) -> str:
        url = _unwrap_name(name)
        if is_relative and is_local(url):
            url = posixpath.join(directory, url)
        if is_local(url):
            return posixpath.join(resolve_directory(os.path.dirname(url)), os.path.basename(url))  # noqa: PTH119, PTH120
        if "/../" in url or "/./" in url:
            scheme, _, path = url.partition("://")
            url = f"{scheme}://{posixpath.normpath(path)}"
        return strip_secrets(url)

    for parent in vrt.iter():
        for node in parent:
            if node.tag not in _FILENAME_TAGS or not (name := (node.text or "").strip()):
                continue
            if parent.tag == "Overview" and not uses_overviews:
                continue
            is_reduced = uses_overviews or _reads_overviews(parent, name)
            if name.startswith(_SIGNATURE):
                yield from list_references(fromstring(name), href, is_reduced)
                continue
            if _NON_FILE.match(_unwrap_name(name)):
                continue
            attributes = {key.lower(): value for key, value in node.items()}
            default = "1" if parent.get("subClass") == "VRTRawRasterBand" else "0"
            yield resolve_name(name, attributes.get("relativetovrt", default) != "0"), is_reduced


def _unwrap_name(name: str) -> str:
    """Return the path or URL of the file in the GDAL dataset `name`."""
    if name.startswith("/vsicurl?"):
        return parse_qs(name.partition("?")[2]).get("url", [name])[0]
    if bucket := re.fullmatch(r"/vsi(s3|gs|az|adls)(?:_streaming)?/(.+)", name):
        return f"{_SCHEMES[bucket[1]]}://{bucket[2]}"
    match = next(filter(None, (wrapper.fullmatch(name) for wrapper in _WRAPPERS)), None)
    return _unwrap_name(match["file"]) if match else name.removeprefix("file://")


def _reads_overviews(source: Element, name: str) -> bool:
    """Return whether GDAL reads overviews: `source` is downsampled or selects an overview."""
    options = (option.get("key", "").upper() for option in source.iter("OOI"))
    if "OVERVIEW_LEVEL" in options or name.startswith("vrt://"):
        return True
    source_rect, target_rect = source.find("SrcRect"), source.find("DstRect")
    if source_rect is None or target_rect is None:
        return False
    # Rounding leaves the sizes of a source at full resolution slightly different.
    return any(
        float(source_rect.get(size, 0)) > 1.01 * float(target_rect.get(size, 0))
        for size in ("xSize", "ySize")
    )
