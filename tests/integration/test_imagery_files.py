"""File formats, file names and directory layouts found in user data."""

import os

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import s3fs
import shapely

from testkit.imagery import CRS, shift_transform


def write_vrt(harness):
    path = harness.write_scene()
    rasterio.shutil.copy(path, path.with_suffix(".vrt"), driver="VRT")
    return path.with_suffix(".vrt")


def write_with_unrelated_files(harness):
    path = harness.write_scene("Forêt d'été [1]/SCÈNE #1 100%.TIF")
    for name in (f"{path.name}.xml", f"._{path.name}", "notes.txt", "Thumbs.db", "@eaDir/a.tif"):
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).write_text("not a raster")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2])
    return path.parents[1]


def write_behind_symlinks(harness):
    """Write a scene behind directory and file symlinks, together with a symlink cycle."""
    os.utime(path := harness.write_scene(), (1e9, 1e9))  # older than its link
    for name in ("links", "top"):
        (harness.directory / name).mkdir()
    (harness.directory / "links/a.tif").symlink_to(path)
    (harness.directory / "links/up").symlink_to(harness.directory / "top")
    (harness.directory / "top/linked").symlink_to(harness.directory / "links")
    return harness.directory / "top"


def write_with_world_file_and_prj(harness):
    path = harness.write_scene(profile="BASELINE", tfw=True)
    path.with_suffix(".tif.aux.xml").unlink()
    path.with_suffix(".prj").write_text(rasterio.CRS.from_string(CRS).to_wkt(version="WKT1_ESRI"))
    return path.parent


COMMON_CASES = {
    "striped": lambda m: m.write_scene(blockysize=1, compress="lzw"),
    "jpeg 2000": lambda m: m.write_scene(
        "a.jp2", driver="JP2OpenJPEG", quality=100, reversible=True
    ),
    "vrt": write_vrt,
    "upper case, sidecars, spaces and accents": write_with_unrelated_files,
}
RARE_CASES = {
    "symbolic links": write_behind_symlinks,
    "a vrt beside its source": lambda m: write_vrt(m).parent,
    "erdas imagine": lambda m: m.write_scene("a.img", driver="HFA").parent,
    "a world file": lambda m: m.write_scene(profile="BASELINE", tfw=True).parent,
    "a world file and a prj": write_with_world_file_and_prj,
    "accents as a Mac spells them": lambda m: (
        m.write_scene("fore\u0302t/a.tif").parents[1] / "forêt"
    ),
    "a file url": lambda m: f"file://{m.write_scene()}",
}


@pytest.mark.parametrize("case", COMMON_CASES)
def test_common_file_format_matches_baseline(harness, case):
    harness.run_and_export(COMMON_CASES[case](harness)).assert_same(harness.baseline)


@pytest.mark.parametrize("case", RARE_CASES)
def test_rare_file_format_matches_baseline(tree_cover, case):
    tree_cover.run_and_export(RARE_CASES[case](tree_cover)).assert_same(tree_cover.baseline)


@pytest.mark.parametrize("path", ["~/in", "in/", "./in/../in/a.tif", "."])
def test_relative_and_home_paths_are_resolved(tree_cover, monkeypatch, path):
    """The second plan must ignore the first plan's store inside the imagery directory."""
    monkeypatch.setenv("HOME", str(tree_cover.directory))
    monkeypatch.chdir(tree_cover.directory)
    expected = tree_cover.plan_run(tree_cover.write_scene())
    (tree_cover.store / "data/own.tif").write_text("not imagery")
    assert tree_cover.plan_run(path).items == expected.items


def test_very_wide_striped_file_is_copied_once(dead_trees):
    wide_bands = np.pad(dead_trees.bands, ((0, 0), (0, 0), (0, 12_000)))
    dead_trees.run_and_export(
        dead_trees.write_scene(bands=wide_bands, compress="deflate")
    ).assert_same(dead_trees.baseline)
    assert list(dead_trees.store.rglob("imagery-*.tif"))


def test_s3_imagery_with_sidecars_and_directory_markers_is_read(tree_cover, bucket):
    directory = tree_cover.write_scene("deep/a b.tif", profile="BASELINE").parent
    assert len(list(directory.iterdir())) == 2  # The georeference is in an .aux.xml.
    fs = s3fs.S3FileSystem()
    fs.put(f"{directory}/*", f"{bucket}/in/deep/")
    fs.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="in/deep/")
    tree_cover.store = f"{bucket}/store"
    tree_cover.run_and_export(f"{bucket}/in/").assert_same(tree_cover.baseline)
    assert fs.glob(f"{bucket}/store/data/mosaic/*/*/imagery-*.tif")


def test_newest_file_takes_priority_unless_year_is_set(dead_trees):
    dead_trees.write_scene("a_2018.tif")
    directory, centre_x = (
        dead_trees.write_scene("b_2020.tif", dead_trees.bands[:, :, :320]).parent,
        dead_trees.transform.c + 192,
    )
    crowns = dead_trees.run_and_export(directory).shapes
    assert set(crowns.image_year[crowns.within(shapely.box(0, 0, centre_x, 1e7))]) == {2020}
    assert set(crowns.image_year[crowns.bounds.minx > centre_x]) == {2018}
    assert set(dead_trees.run_and_export(directory, "--year", 2018).shapes.image_year) == {2018}
    assert "only from 2018, 2020" in dead_trees.run_command("run", directory, "--year", 2016)[1]


@pytest.mark.parametrize(
    ("names", "expected_count"),
    [
        (["2018/a.tif", "2020/a.tif"], 1),
        (["download 2024/a.tif", "download 2024/b.tif"], 2),
        (["tile_1000.tif", "tile_2000.tif"], 2),
        (["a_2020_1000.tif", "a_2020_2000.tif", "a_2018_2000.tif"], 2),
    ],
)
def test_year_is_parsed_from_path_but_counter_is_not(tree_cover, names, expected_count):
    for index, name in enumerate(names):
        tree_cover.write_scene(
            name, transform=shift_transform(tree_cover.transform, 160 * index, 0)
        )
    assert tree_cover.plan_run(tree_cover.directory / "in", "--year", 2020).scenes == expected_count


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tif", "<html>Sign in</html>", "a.tif"),
        ("a.tif", "", "a.tif"),
        ("m_3711801.ZIP", "PK", "Unzip it first"),
        ("county.sid", "msid", "Convert it first"),
        ("notes.txt", "", "has no .tif"),
    ],
)
def test_directory_without_imagery_is_rejected(dead_trees, name, content, message):
    (dead_trees.directory / name).write_text(content)
    assert message in dead_trees.run_expecting_input_error(dead_trees.directory)


def test_missing_files_are_rejected(dead_trees):
    assert "does not exist" in dead_trees.run_expecting_input_error(
        dead_trees.directory / "nowhere"
    )
    vrt = write_vrt(dead_trees)
    vrt.with_suffix(".tif").unlink()
    assert "a.tif" in dead_trees.run_expecting_input_error(vrt)
    (dead_trees.directory / "link.tif").symlink_to(dead_trees.directory / "nowhere")
    vrt.unlink()
    assert "link.tif" in dead_trees.run_expecting_input_error(dead_trees.directory)
