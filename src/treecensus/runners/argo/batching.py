"""Splitting of pending tiles into groups (one inference pod) and batches (one workflow)."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from pydantic import BaseModel

# Argo rewrites the whole Workflow object on every update, and each tile adds about 11 kB to it.
MAX_BATCH_TILES = 40
# A group waits for its slowest mosaic, and each of its nodes stores all of its tile names.
MAX_GROUP_TILES = 8


class TileGroup(BaseModel):
    """Tiles that share an inference pod; `done` is the number of steps they have completed."""

    done: int
    tiles: list[str]


def split_into_batches(
    pending: Mapping[str, int], pixel_counts: Mapping[str, int], max_group_pixels: float
) -> list[list[TileGroup]]:
    """Split `pending` tiles into batches of groups, those with the most completed steps first."""
    batches: list[list[TileGroup]] = []
    for group in _group_tiles(pending, pixel_counts, max_group_pixels):
        if not batches or sum(len(g.tiles) for g in (*batches[-1], group)) > MAX_BATCH_TILES:
            batches.append([])
        batches[-1].append(group)
    return batches


def _group_tiles(
    pending: Mapping[str, int], pixel_counts: Mapping[str, int], max_group_pixels: float
) -> Iterator[TileGroup]:
    sorted_tiles = sorted(pending, key=lambda tile: -pending[tile])
    for done_count, tiles in groupby(sorted_tiles, pending.__getitem__):
        members: list[str] = []
        for tile in tiles:
            too_large = sum(pixel_counts[name] for name in (*members, tile)) > max_group_pixels
            if members and (too_large or len(members) == MAX_GROUP_TILES):
                yield TileGroup(done=done_count, tiles=members)
                members = []
            members.append(tile)
        yield TileGroup(done=done_count, tiles=members)
