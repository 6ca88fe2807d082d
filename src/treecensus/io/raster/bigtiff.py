"""The layout of a Cloud-Optimized BigTIFF or classic TIFF whose blocks are already compressed."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow

# Maps each tag to its field type and encoded value.
TiffTags = dict[int, tuple[int, bytes]]
BLOCK_PX = 512
COMPRESSION, PREDICTOR = 259, 317
_SUBFILE, _WIDTH, _HEIGHT, _PLANAR = 254, 256, 257, 284
_BLOCK_WIDTH, _BLOCK_HEIGHT, _OFFSETS, _SIZES = 322, 323, 324, 325
_MAIN_IMAGE_ONLY = {33550, 33922, 34264, 34735, 34736, 34737, 42112}
_SHORT, _LONG, _LONG8 = 3, 4, 16
_TYPE_BYTES = {1: 1, 2: 1, _SHORT: 2, _LONG: 4, 12: 8, _LONG8: 8}
# GDAL's structural metadata, which lets it fetch blocks without reading the block index.
_LAYOUT = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)


def read_tags(content: bytes) -> TiffTags:
    """Return the tags in the first directory of a little-endian BigTIFF."""
    (start,) = struct.unpack_from("<Q", content, 8)
    tags = {}
    for index in range(struct.unpack_from("<Q", content, start)[0]):
        entry_offset = start + 8 + 20 * index
        tag, field_type, count, pointer = struct.unpack_from("<HHQQ", content, entry_offset)
        length = count * _TYPE_BYTES[field_type]
        value_offset = entry_offset + 12 if length <= 8 else pointer
        tags[tag] = field_type, content[value_offset : value_offset + length]
    return tags


def encode_short_tags(values: Mapping[int, int]) -> TiffTags:
    return {tag: (_SHORT, struct.pack("<H", value)) for tag, value in values.items()}


def write_cog(
    path: Path,
    tags: TiffTags,
    shapes: Sequence[tuple[int, int]],
    iter_blocks: Callable[[int], Iterable[tuple[PixelWindow, bytes]]],
    *,
    is_bigtiff: bool,
) -> None:
    """Write a COG with one pyramid level per entry of `shapes`, finest first.

    `iter_blocks(level)` yields the compressed blocks of a level in row-major order.
    """
    ghost_header = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(_LAYOUT) + _LAYOUT
    offset_dtype = np.dtype("<u8" if is_bigtiff else "<u4")
    header = struct.pack("<2s3H", b"II", 43, 8, 0) if is_bigtiff else struct.pack("<2sH", b"II", 42)
    start = len(header) + offset_dtype.itemsize + len(ghost_header) + len(ghost_header) % 2
    header += start.to_bytes(offset_dtype.itemsize, "little")
    # The offset and byte count of each block, by its row and column. Both are 0 if it is omitted.
    block_tables = [
        np.zeros((2, *(-(-n // BLOCK_PX) for n in shape)), offset_dtype) for shape in shapes
    ]
    with path.open("wb") as file:
        file.seek(start + len(_encode_directories(tags, shapes, block_tables, start)))
        for level in reversed(range(len(shapes))):
            for block, content in iter_blocks(level):
                row, column = block.top // BLOCK_PX, block.left // BLOCK_PX
                block_tables[level][:, row, column] = file.tell() + 4, len(content)
                file.writelines((struct.pack("<I", len(content)), content, content[-4:]))
        file.seek(0)
        file.write((header + ghost_header).ljust(start, b"\0"))
        file.write(_encode_directories(tags, shapes, block_tables, start))


def _encode_directories(
    tags: TiffTags, shapes: Sequence[tuple[int, int]], block_tables: list[NDArray[Any]], start: int
) -> bytes:
    encoded = b""
    for level, (height, width) in enumerate(shapes):
        offsets, sizes = block_tables[level]
        level_tags = {k: v for k, v in tags.items() if not level or k not in _MAIN_IMAGE_ONLY}
        long_values = {_WIDTH: width, _HEIGHT: height} | ({_SUBFILE: 1} if level else {})
        level_tags |= {tag: (_LONG, struct.pack("<I", value)) for tag, value in long_values.items()}
        level_tags |= encode_short_tags(
            {_PLANAR: 1, _BLOCK_WIDTH: BLOCK_PX, _BLOCK_HEIGHT: BLOCK_PX}
        )
        is_bigtiff, is_last = offsets.itemsize == 8, level == len(block_tables) - 1
        offset_type = _LONG8 if is_bigtiff else _LONG
        level_tags[_OFFSETS] = offset_type, offsets.tobytes()
        level_tags[_SIZES] = offset_type, sizes.tobytes()
        encoded += _encode_directory(
            level_tags, start + len(encoded), is_last=is_last, is_bigtiff=is_bigtiff
        )
    return encoded


def _encode_directory(tags: TiffTags, start: int, *, is_last: bool, is_bigtiff: bool) -> bytes:
    offset = struct.Struct("<Q" if is_bigtiff else "<I")
    entry = struct.Struct("<HHQ8s" if is_bigtiff else "<HHI4s")
    entries, values = struct.pack("<Q" if is_bigtiff else "<H", len(tags)), b""
    values_start = start + len(entries) + entry.size * len(tags) + offset.size
    for tag, (field_type, value) in sorted(tags.items()):
        is_inline = len(value) <= offset.size
        inline_value = value if is_inline else offset.pack(values_start + len(values))
        entries += entry.pack(tag, field_type, len(value) // _TYPE_BYTES[field_type], inline_value)
        values += b"" if is_inline else value + b"\0" * (len(value) % 2)
    return entries + offset.pack(0 if is_last else values_start + len(values)) + values
