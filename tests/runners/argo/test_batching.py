from hypothesis import given
from hypothesis import strategies as st

from treecensus.runners.argo.batching import MAX_BATCH_TILES, split_into_batches

TILES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 150)), max_size=200)


@given(TILES)
def test_batches_partition_tiles_by_stage_within_size_limits(tiles):
    pending = {f"t{index}": done_count for index, (done_count, _) in enumerate(tiles)}
    pixel_counts = {f"t{index}": size for index, (_, size) in enumerate(tiles)}
    batches = split_into_batches(pending, pixel_counts, max_group_pixels=100)
    groups = [group for batch in batches for group in batch]
    assert sorted((t, group.done) for group in groups for t in group.tiles) == sorted(
        pending.items()
    )
    for group in groups:
        assert len(group.tiles) == 1 or 0 <= sum(pixel_counts[tile] for tile in group.tiles) <= 100
    for batch in batches:
        assert 0 < sum(len(group.tiles) for group in batch) <= MAX_BATCH_TILES


def test_small_tiles_are_grouped_and_large_tile_is_separate():
    pixel_counts = {"a": 30, "b": 30, "c": 500, "d": 10}
    (batch,) = split_into_batches(
        dict.fromkeys(pixel_counts, 0), pixel_counts, max_group_pixels=100
    )
    assert [group.tiles for group in batch] == [["a", "b"], ["c"], ["d"]]
