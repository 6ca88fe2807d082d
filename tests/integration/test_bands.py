"""Band layouts and dtypes either match the baseline result or are rejected with the reason."""

import numpy as np
import pytest

SUPERDOVE = ("coastal_blue", "blue", "green_i", "green", "yellow", "red", "rededge", "nir")
WORLDVIEW = ("Coastal", "Blue", "Green", "Yellow", "Red", "RedEdge", "NIR1", "NIR2")
ALPHA_OPTIONS = {"photometric": "RGB", "alpha": "YES"}


def test_nir_tagged_as_alpha_is_read_as_data(harness):
    bands = harness.bands.copy()
    bands[3, : bands.shape[1] // 5] = 0
    result = harness.run_and_export(harness.write_scene("tagged.tif", bands, **ALPHA_OPTIONS))
    result.assert_same(harness.run_and_export(harness.write_scene("untagged.tif", bands)))
    assert result.observed_ha == harness.baseline.observed_ha


def replace_nir_with_alpha(bands, opaque=255):
    """Return the RGB bands with an alpha band that masks the top rows."""
    alpha = np.full_like(bands[:1], opaque)
    alpha[:, :20] = 0
    return np.concatenate([bands[:3], alpha])


def add_feathered_alpha(bands):
    bands = replace_nir_with_alpha(bands)
    bands[3, 20:23] = np.array([60, 130, 200])[:, None]
    return bands


def pad_with_transparency(bands):
    """Imitate a drone mosaic whose extent is mostly transparent."""
    return np.pad(replace_nir_with_alpha(bands), ((0, 0), (0, 480), (640, 0)))


WITHOUT_NIR = {
    "no fourth band": (lambda bands: bands[:3], {}),
    "tagged alpha": (replace_nir_with_alpha, ALPHA_OPTIONS),
    "untagged alpha": (replace_nir_with_alpha, {}),
    "feathered alpha": (add_feathered_alpha, ALPHA_OPTIONS),
    "alpha of 0 and 1": (lambda bands: replace_nir_with_alpha(bands, 1), {}),
    "mostly empty": (pad_with_transparency, ALPHA_OPTIONS),
}


@pytest.mark.parametrize("case", WITHOUT_NIR)
def test_rgb_with_true_alpha_is_rejected_as_missing_nir(harness, case):
    modify_bands, options = WITHOUT_NIR[case]
    assert "is missing the nir band" in harness.run_expecting_input_error(
        harness.write_scene(bands=modify_bands(harness.bands), **options)
    )


BAND_ORDERS = {
    "blue green red nir": ([2, 1, 0, 3], ("Blue", "GREEN", "Band 3: Red", "Near-Infrared")),
    "superdove": ([2, 2, 1, 1, 0, 0, 3, 3], SUPERDOVE),
}


@pytest.mark.parametrize("case", BAND_ORDERS)
def test_named_bands_are_reordered(harness, case):
    order, names = BAND_ORDERS[case]
    harness.run_and_export(
        harness.write_scene(bands=harness.bands[order], names=names)
    ).assert_same(harness.baseline)


@pytest.mark.parametrize(
    ("order", "names", "flags"),
    [
        ([3, 0, 1, 2], None, ["--bands", "NIR, r, g, b"]),
        ([0, 2, 1, 2, 0, 1, 3, 0], WORLDVIEW, []),
        ([0, 1, 2, 3], ("Band_1", "Band_2", "Band_3", "Band_4"), []),
    ],
)
def test_band_flag_and_alternative_names_are_recognized(tree_cover, order, names, flags):
    tree_cover.run_and_export(
        tree_cover.write_scene(bands=tree_cover.bands[order], names=names), *flags
    ).assert_same(tree_cover.baseline)


@pytest.mark.parametrize(
    ("order", "names", "flags", "message"),
    [
        ([0, 1, 2, 3] * 2, None, [], "--bands"),
        ([0, 1, 2, 3], None, ["--bands", "red,green"], "names 2 bands"),
        ([2, 1, 0, 3], ("B2", "B3", "B4", "B8"), [], "--bands"),
        ([3, 0, 1, 2], ("Band_4", "Band_1", "Band_2", "Band_3"), [], "non-standard order"),
        ([0], None, [], "is missing the"),
    ],
)
def test_ambiguous_bands_are_rejected(dead_trees, order, names, flags, message):
    assert message in dead_trees.run_expecting_input_error(
        dead_trees.write_scene(bands=dead_trees.bands[order], names=names), *flags
    )


def scale_bands(bands, dtype, scale):
    values = bands * (scale / 255)
    return (values if "float" in dtype else np.rint(values)).astype(dtype)


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 10_000), ("float32", 1)])
def test_non_uint8_imagery_requires_scale_and_matches_baseline(harness, dtype, scale):
    imagery = harness.write_scene(bands=scale_bands(harness.bands, dtype, scale))
    assert "--scale" in harness.run_expecting_input_error(imagery)
    harness.run_and_export(imagery, "--scale", scale).assert_same(harness.baseline)


@pytest.mark.parametrize(
    ("dtype", "actual_scale", "declared_scale"),
    [("float64", 1, 10_000), ("int16", 10_000, 1), ("uint16", 255, 10_000)],
)
def test_mismatched_scale_is_rejected(dead_trees, dtype, actual_scale, declared_scale):
    imagery = dead_trees.write_scene(bands=scale_bands(dead_trees.bands, dtype, actual_scale))
    assert "does not match" in dead_trees.run_expecting_input_error(
        imagery, "--scale", declared_scale
    )


def test_scale_is_not_applied_to_uint8_files(tree_cover):
    tree_cover.write_scene("top.tif", tree_cover.bands[:, :60])
    path = tree_cover.write_scene("whole.tif", scale_bands(tree_cover.bands, "int16", 10_000))
    tree_cover.run_and_export(path.parent, "--scale", 10_000).assert_same(tree_cover.baseline)


def test_complex_dtype_is_rejected(dead_trees):
    assert "complex" in dead_trees.run_expecting_input_error(
        dead_trees.write_scene(bands=dead_trees.bands.astype("complex64")), "--scale", 255
    )
