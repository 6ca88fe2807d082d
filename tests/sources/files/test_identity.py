"""A rerun redoes a source if and only if its pixels or georeference may have changed."""

import json
import os
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.vrt import WarpedVRT

import treecensus
from testkit.imagery import CRS, DEFAULT_TRANSFORM, shift_transform, write_scene
from testkit.satellites import FakePlanetScene, ReflectanceLandscape, make_offset_box
from tests.docs.files import label_sample
from treecensus.io.store import compute_cache_key
from treecensus.sources.files import scenes
from treecensus.sources.files.identity import SourceIdentity
from treecensus.sources.scene import LegacyIdentity

SIZE_PX = 192
BAND_NAMES = ("red", "green", "blue", "nir")
STATISTICS = '<Metadata><MDI key="STATISTICS_MEAN">90</MDI></Metadata>'


class Workspace:
    """Tests edit the files in `directory`. Runs read them at `url`, which may be a bucket."""

    def __init__(self, cli, tmp_path, bands, bucket):
        self.cli, self.bands = cli, bands[:, :SIZE_PX, :SIZE_PX]
        self.directory, self.store = tmp_path / "in", tmp_path / "store"
        self.url, self._uploaded = bucket or str(self.directory), {}
        self.flags = "--store", self.store, "--name", "run"
        self.image = write_scene(self.directory / "a.tif", self.bands, names=BAND_NAMES)

    def upload_changes(self):
        for path in self.directory.rglob("*.*") if "://" in self.url else ():
            if self._uploaded.get(path) != (content := path.read_bytes()):
                name = path.relative_to(self.directory)
                fsspec.filesystem("s3").pipe(f"{self.url}/{name}", content)
                self._uploaded[path] = content

    def run(self, imagery, *flags, verb="run", product="dead-trees"):
        self.upload_changes()
        source = f"--imagery={self.url}/{imagery}"
        code, printed = self.cli(verb, product, source, *self.flags, *flags)
        assert code == 0, printed
        return treecensus.status(self.store, "run")

    def build_mosaic(self, imagery, *flags):
        """Return the id of the mosaic item, whose key every later step's depends on."""
        return self.run(imagery, "--until=mosaic", *flags).items["mosaic"]

    def write_vrt(self, name, source, scale=1):
        with rasterio.open(self.directory / source) as file:
            size, count, transform = file.width, file.count, file.transform
        rectangle = 'xOff="0" yOff="0" xSize="{0}" ySize="{0}"'.format
        bands = "".join(
            f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource>'
            f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
            f"<SourceBand>{band}</SourceBand><SrcRect {rectangle(size)}/>"
            f"<DstRect {rectangle(size // scale)}/></SimpleSource></VRTRasterBand>"
            for band in range(1, count + 1)
        )
        terms = ",".join(map(str, (transform @ transform.scale(scale)).to_gdal()))
        (self.directory / name).write_text(
            f'<VRTDataset rasterXSize="{size // scale}" rasterYSize="{size // scale}">'
            f"<SRS>{CRS}</SRS><GeoTransform>{terms}</GeoTransform>{bands}</VRTDataset>"
        )
        return name

    def write_nested_vrt(self, source="a.tif"):
        return self.write_vrt("state.vrt", self.write_vrt("county.vrt", source))

    def write_warped_vrt(self):
        with rasterio.open(self.image) as file, WarpedVRT(file, crs="EPSG:32611") as warped:
            rasterio.shutil.copy(warped, self.directory / "warped.vrt", driver="VRT")
        return "warped.vrt"

    def write_pam(self, dataset="", band=""):
        Path(f"{self.image}.aux.xml").write_text(
            f'<PAMDataset>{dataset}<PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>'
        )

    def write_statistics(self, name):
        """As a GIS does, which rewrites a VRT and gives any other format a sidecar."""
        before = {path: path.read_bytes() for path in self.directory.iterdir()}
        with rasterio.open(self.directory / name) as file:
            file.stats()
        assert before != {path: path.read_bytes() for path in self.directory.iterdir()}

    def write_overviews(self, value=1):
        overview = np.full((4, SIZE_PX // 2, SIZE_PX // 2), value, np.uint8)
        write_scene(Path(f"{self.image}.ovr"), overview)

    def write_mask(self, row_count):
        mask = np.full((1, SIZE_PX, SIZE_PX), 255, np.uint8)
        mask[:, :row_count] = 0
        with rasterio.open(write_scene(Path(f"{self.image}.msk"), mask), "r+") as file:
            file.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": 2 for band in range(1, 5)})

    def overwrite_pixels(self, name="a.tif", value=100):
        with rasterio.open(self.directory / name, "r+") as file:
            file.write(np.full((file.count, *file.shape), value, np.uint8))


@pytest.fixture(params=["local", "s3"])
def workspace(request, cli, tmp_path, landscape):
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None
    return Workspace(cli, tmp_path, landscape.bands, bucket)


@pytest.fixture
def local(cli, tmp_path, landscape):
    return Workspace(cli, tmp_path, landscape.bands, None)


SOURCES = {
    "tif": lambda _: "a.tif",
    "vrt": lambda workspace: workspace.write_vrt("a.vrt", "a.tif"),
    "nested vrt": Workspace.write_nested_vrt,
    "warped vrt": Workspace.write_warped_vrt,
}


@pytest.mark.parametrize("kind", ["vrt", "nested vrt", "warped vrt"])
def test_new_pixels_under_a_vrt_give_a_new_count(workspace, kind):
    imagery = SOURCES[kind](workspace)
    assert workspace.run(imagery).totals["dead_trees"] > 0
    workspace.overwrite_pixels()
    assert workspace.run(imagery).totals["dead_trees"] == 0


def test_an_edited_inner_vrt_is_redone(workspace):
    before = workspace.build_mosaic(imagery := workspace.write_nested_vrt())
    county = workspace.directory / "county.vrt"
    county.write_text(county.read_text().replace("<SourceBand>1", "<SourceBand>2"))
    assert workspace.build_mosaic(imagery) != before


def test_a_new_mask_changes_the_observed_area(workspace):
    areas_ha = []
    for row_count in (SIZE_PX // 4, SIZE_PX // 2):
        workspace.write_mask(row_count)
        areas_ha.append(workspace.run("a.tif").totals["observed_ha"])
    assert areas_ha[1] == pytest.approx(areas_ha[0] * 2 / 3, rel=0.01)


@pytest.mark.parametrize(
    "edit",
    [lambda w: w.write_mask(9), lambda w: w.write_pam(band="<NoDataValue>7</NoDataValue>")],
    ids=["mask", "nodata"],
)
def test_a_sidecar_under_a_vrt_is_redone(workspace, edit):
    before = workspace.build_mosaic(imagery := workspace.write_nested_vrt())
    edit(workspace)
    assert workspace.build_mosaic(imagery) != before


def test_a_new_world_file_is_redone(local):
    ids = []
    for transform in (DEFAULT_TRANSFORM, shift_transform(DEFAULT_TRANSFORM, 50, 0)):
        terms = (transform @ transform.translation(0.5, 0.5)).column_vectors
        (local.directory / "a.tfw").write_text("".join(f"{x}\n{y}\n" for x, y in terms))
        if not ids:
            write_scene(local.directory / "b.tif", local.bands, None).replace(local.image)
        ids.append(local.build_mosaic("a.tif"))
    assert ids[0] != ids[1]


def test_overviews_count_under_a_vrt_that_downsamples(workspace):
    workspace.write_overviews(1)
    before = workspace.build_mosaic(imagery := workspace.write_vrt("a.vrt", "a.tif", scale=2))
    workspace.write_overviews(2)
    with rasterio.open(workspace.directory / imagery) as file:
        assert (file.read() == 2).all()
    assert workspace.build_mosaic(imagery) != before


@pytest.mark.parametrize(
    ("workspace", "dataset", "band"),
    [
        (
            "local",
            f"<GeoTransform>{str(shift_transform(DEFAULT_TRANSFORM, 9, 0).to_gdal())[1:-1]}"
            "</GeoTransform>",
            "",
        ),
        ("local", "<SRS>EPSG:32611</SRS>", ""),
        ("local", '<Metadata><MDI key="ACQUISITION_DATE">2020-07-15</MDI></Metadata>', ""),
        ("local", "", "<NoDataValue>7</NoDataValue>"),
        ("s3", "", "<NoDataValue>7</NoDataValue>"),
        ("local", "", "<Description>Red</Description>"),
        ("local", "", "<ColorInterp>Red</ColorInterp>"),
        ("local", "", "<Scale>2</Scale>"),
    ],
    ids=["transform", "crs", "date", "nodata", "s3 nodata", "description", "colour", "scale"],
    indirect=["workspace"],
)
def test_a_property_in_a_pam_sidecar_counts_and_its_statistics_do_not(workspace, dataset, band):
    before = workspace.build_mosaic("a.tif")
    workspace.write_pam(dataset, band)
    assert (after := workspace.build_mosaic("a.tif")) != before
    workspace.write_pam(dataset, band + STATISTICS)
    assert workspace.build_mosaic("a.tif") == after


@pytest.mark.parametrize("kind", SOURCES)
def test_statistics_and_overviews_redo_nothing_and_keep_a_sample(workspace, kind, tmp_path):
    before = workspace.run(imagery := SOURCES[kind](workspace))
    sample = tmp_path / "sample.gpkg"
    assert workspace.cli("sample", sample, "--points=20", "--plots=0", *workspace.flags)[0] == 0
    label_sample(sample)
    for name in sorted(path.name for path in workspace.directory.iterdir()):
        workspace.write_statistics(name)
    workspace.write_overviews()
    after = workspace.run(imagery)
    assert {part: after.items[part] for part in before.items} == before.items
    code, printed = workspace.cli("estimate", sample, *workspace.flags)
    assert code == 0, printed


def test_a_step_refuses_a_nested_source_that_changed_after_planning(workspace):
    workspace.run(workspace.write_nested_vrt(), "--no-estimate", verb="plan")
    workspace.write_statistics("state.vrt")
    workspace.upload_changes()
    shutil.copytree(workspace.store, unchanged := workspace.store.with_name("copy"))
    assert workspace.cli("step", "mosaic", "--store", unchanged, "--name=run")[0] == 0
    workspace.overwrite_pixels()
    workspace.upload_changes()
    code, printed = workspace.cli("step", "mosaic", *workspace.flags)
    assert (code, "has changed since" in printed) == (1, True)


def test_a_cycle_of_vrts_is_an_error(local):
    imagery = local.write_nested_vrt()
    county = local.directory / "county.vrt"
    county.write_text(county.read_text().replace("a.tif", imagery))
    code, printed = local.cli("run", "dead-trees", f"--imagery={county}", *local.flags)
    assert (code, "county.vrt" in printed) == (2, True)


def test_a_missing_source_is_an_error_while_another_vrt_is_open(local):
    imagery = local.directory / local.write_nested_vrt()
    shutil.copy(local.image, local.directory / "b.tif")
    local.image.unlink()
    with rasterio.open(local.directory / local.write_vrt("b.vrt", "b.tif")) as other:
        other.read()
        code, printed = local.cli("run", "dead-trees", f"--imagery={imagery}", *local.flags)
    assert (code, "a.tif" in printed) == (2, True)


def test_an_unreadable_source_is_not_read_as_zeros_on_retry(local):
    imagery = local.directory / local.write_nested_vrt()
    shutil.copy(local.image, local.directory / "b.tif")
    local.image.write_bytes(b"not a raster")
    with rasterio.open(local.directory / local.write_vrt("b.vrt", "b.tif")) as other:
        other.read()
        for _ in range(2):
            code, printed = local.cli("run", "dead-trees", f"--imagery={imagery}", *local.flags)
            assert code != 0
            assert "a.tif" in printed


def write_map(workspace, value):
    codes = np.full((1, 2 * SIZE_PX, 2 * SIZE_PX), value, np.uint8)
    write_scene(
        workspace.directory / "map.tif", codes, shift_transform(DEFAULT_TRANSFORM, -96, -96)
    )


def write_analysis_config(workspace, name):
    config = workspace.store.with_name("run.json")
    analysis = {"live_trees": f"{workspace.url}/{name}", "live_trees_per": "hectare"}
    config.write_text(json.dumps({"analysis": analysis}))
    return f"--config={config}"


def test_new_land_cover_under_a_vrt_is_redone(workspace):
    write_map(workspace, 10)
    flag = f"--landcover={workspace.url}/{workspace.write_nested_vrt('map.tif')}"
    assert workspace.run("a.tif", flag).totals["observed_ha"] > 0
    workspace.overwrite_pixels("map.tif", 80)
    assert workspace.run("a.tif", flag).totals["observed_ha"] == 0


def test_an_analysis_map_is_redone_for_its_pixels_and_not_for_its_statistics(workspace):
    write_map(workspace, 100)
    flag = write_analysis_config(workspace, workspace.write_nested_vrt("map.tif"))
    before = workspace.run("a.tif", flag).items
    workspace.write_statistics("state.vrt")
    assert workspace.run("a.tif", flag).items == before
    workspace.overwrite_pixels("map.tif", 50)
    after = workspace.run("a.tif", flag).items
    assert after["infer"] == before["infer"]
    assert after["postprocess"] != before["postprocess"]


def test_a_new_cloud_mask_of_a_satellite_scene_is_redone(workspace):
    scene = FakePlanetScene("20191010_090000_10_2400", make_offset_box(0, 0, 360, 360))
    mask = scene.write_bundle(ReflectanceLandscape(120), workspace.directory / "order")[
        "ortho_udm2"
    ]
    flags = "--until=mosaic", "--landcover=none"
    before = workspace.run("order", *flags, product="tree-cover").items["mosaic"]
    with rasterio.open(mask, "r+") as file:
        file.write(np.zeros((1, 9, 9), np.uint8), [1], window=((0, 9), (0, 9)))
    assert workspace.run("order", *flags, product="tree-cover").items["mosaic"] != before


def run_as_release(workspace, *arguments):
    """With the identities of release 0.1.0."""

    def identify(file, _driver, gdal_files, _directories):
        if "://" in file.href:
            members = tuple(Path(name).name for name in gdal_files[1:])
            identity = compute_cache_key(file.info["size"], file.info["ETag"])
        else:
            members = tuple(gdal_files[1:])
            identity = compute_cache_key(
                [(s.st_size, s.st_mtime_ns) for s in map(os.stat, gdal_files)]
            )
        legacy = LegacyIdentity(identity=identity, members=members, modified=file.modified)
        return SourceIdentity(identity, members, file.modified, legacy)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scenes, "identify_raster", identify)
        return workspace.run(*arguments).items


def test_a_released_run_with_sidecars_keeps_its_identity_until_its_pixels_change(workspace):
    workspace.write_pam(band=STATISTICS)
    workspace.write_overviews()
    before = run_as_release(workspace, "a.tif")
    assert workspace.run("a.tif").items == before
    workspace.write_statistics("a.tif")
    assert workspace.run("a.tif").items == before
    workspace.overwrite_pixels()
    assert workspace.run("a.tif").totals["dead_trees"] == 0


def test_a_released_run_on_local_vrts_keeps_its_identities(local):
    write_map(local, 10)
    flags = [f"--landcover={local.url}/{local.write_vrt('cover.vrt', 'map.tif')}"]
    flags += [write_analysis_config(local, local.write_vrt("live.vrt", "map.tif"))]
    before = run_as_release(local, imagery := local.write_vrt("a.vrt", "a.tif"), *flags)
    assert local.run(imagery, *flags).items == before
    for name in (imagery, "cover.vrt", "live.vrt"):
        local.write_statistics(name)
    assert local.run(imagery, *flags).items == before
    # This reads the sources again, and so checks their identities.
    shutil.rmtree(local.store / "data/postprocess")
    assert local.run(imagery, *flags).items == before


def test_a_released_run_whose_identity_missed_a_file_is_redone(workspace):
    run_as_release(workspace, imagery := workspace.write_nested_vrt())
    workspace.overwrite_pixels()
    assert workspace.run(imagery).totals["dead_trees"] == 0
