"""A nodata collar is unobserved: it creates no edge crowns and is excluded from statistics."""

import numpy as np
import pytest

from testkit.imagery import shift_transform

UINT8_SCALE_FLAGS = "--scale", 255


def add_collar(bands, value, dtype="uint8"):
    return np.pad(bands.astype(dtype), ((0, 0), (70, 3), (41, 90)), constant_values=value)


def add_collar_with_mask_band(bands):
    return np.concatenate([add_collar(bands, 99), add_collar(np.full_like(bands[:1], 255), 0)])


# Each case returns the bands, their write options and the required CLI flags.
COMMON_CASES = {
    "a value": lambda b: (add_collar(b, 255), {"nodata": 255}, ()),
    "a mask band": lambda b: (add_collar(b, 180), {"mask": add_collar(b, 0)[0] > 0}, ()),
    "nan": lambda b: (add_collar(b, np.nan, "float32"), {}, UINT8_SCALE_FLAGS),
    "untagged black": lambda b: (add_collar(b, 0), {}, ()),
}
RARE_CASES = {
    "untagged white": lambda b: (add_collar(b, 255), {}, ()),
    "untagged 65535": lambda b: (add_collar(b, 65535, "uint16"), {}, UINT8_SCALE_FLAGS),
    "-9999": lambda b: (add_collar(b, -9999, "int16"), {"nodata": -9999}, UINT8_SCALE_FLAGS),
    "untagged -9999": lambda b: (add_collar(b, -9999, "int16"), {}, UINT8_SCALE_FLAGS),
    "-3.4e38": lambda b: (
        add_collar(b, -3.4e38, "float32"),
        {"nodata": -3.4e38},
        UINT8_SCALE_FLAGS,
    ),
    "black, with another value tagged": lambda b: (add_collar(b, 0), {"nodata": 255}, ()),
    "an unnamed fifth band": lambda b: (add_collar_with_mask_band(b), {}, ()),
}


def assert_collar_unobserved(harness, bands, options, flags):
    imagery = harness.write_scene(
        bands=bands, transform=shift_transform(harness.transform, -41, -70), **options
    )
    harness.run_and_export(imagery, *flags).assert_same(harness.baseline)


@pytest.mark.parametrize("case", COMMON_CASES)
def test_common_collar_is_unobserved(harness, case):
    assert_collar_unobserved(harness, *COMMON_CASES[case](harness.bands))


@pytest.mark.parametrize("case", RARE_CASES)
def test_rare_collar_is_unobserved(tree_cover, case):
    assert_collar_unobserved(tree_cover, *RARE_CASES[case](tree_cover.bands))


def test_white_roof_is_observed(tree_cover):
    bands = tree_cover.bands.copy()
    bands[:, 40:70, 50:80] = 255
    assert (
        tree_cover.run_and_export(tree_cover.write_scene(bands=bands)).observed_ha
        == tree_cover.baseline.observed_ha
    )


def test_collar_does_not_mask_overlapping_file(tree_cover):
    tree_cover.write_scene(
        "a_2020.tif",
        add_collar(tree_cover.bands[:, :50, :50], 0),
        shift_transform(tree_cover.transform, -41, -70),
    )
    tree_cover.run_and_export(tree_cover.write_scene("b_2018.tif").parent).assert_same(
        tree_cover.baseline
    )
