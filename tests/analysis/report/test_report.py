import base64
import html.parser
import re
import shutil
from xml.etree import ElementTree

import geopandas
import numpy as np
import pandas as pd
import pytest
import s3fs
import shapely

import treecensus
from testkit.cover import make_farmland, make_farmland_transform, run_tree_cover
from testkit.imagery import CRS, DEFAULT_TRANSFORM, make_centred_transform, write_scene
from treecensus.analysis.report import formatting
from treecensus.api.change import measure_change
from treecensus.api.report import write_report
from treecensus.api.validation import validate

ZONE_NAMES = ["<script>alert(1)</script>", "=1+1", "$x^$ & _森林\x07"]


class ReportParser(html.parser.HTMLParser):
    """Collects the tags, URLs and text of a report's HTML."""

    def __init__(self, content):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(content.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def svg_texts(self):
        svgs = (url.partition(",")[2] for url in self.urls if url.startswith("data:image/svg"))
        roots = (ElementTree.fromstring(base64.b64decode(svg)) for svg in svgs)
        return {text.text for root in roots for text in root.findall(".//{*}text")}


def test_report_escapes_names_and_is_self_contained(landscape, tmp_path, bucket):
    strips = [
        shapely.box(*DEFAULT_TRANSFORM @ (left, 999), *DEFAULT_TRANSFORM @ (left + 220, -99))
        for left in (-9, 211, 431)
    ]
    geopandas.GeoDataFrame({"name": ZONE_NAMES}, geometry=strips, crs=CRS).to_file(
        tmp_path / "z.gpkg"
    )
    scene = write_scene(tmp_path / "a_20200715.tif", landscape.bands)
    status = treecensus.run(
        "dead-trees", imagery=scene, store=bucket, name="a", zones=tmp_path / "z.gpkg"
    )

    report = write_report(f"{bucket}/my report.html", bucket, "a", title="<b>Ours</b>")

    filesystem = s3fs.S3FileSystem()
    page = ReportParser(filesystem.cat_file(report.page))
    assert "script" not in page.tags
    assert all(name in page.text for name in (*ZONE_NAMES, "<b>Ours</b>", "2020-07-15"))
    assert {*ZONE_NAMES[:2], ZONE_NAMES[2].replace("\x07", " ")} <= page.svg_texts
    assert f"{status.totals['dead_trees']} standing dead trees" in page.text
    assert "not been checked" in page.text
    assert "Partial" not in page.text
    links = {url for url in page.urls if not url.startswith(("data:", "#"))}
    assert all(filesystem.exists(f"{bucket}/{link.replace('%20', ' ')}") for link in links)
    assert len(links) > 5
    assert report.missing["Percent mortality"].startswith("analysis.live_trees")
    assert "By zone" not in report.missing
    csv_table = pd.read_csv(filesystem.open(f"{report.tables}/zones.csv"), index_col="zone")
    parquet_table = pd.read_parquet(filesystem.open(f"{report.tables}/zones.parquet")).set_index(
        "zone"
    )
    assert csv_table.dead_trees["'=1+1"] == parquet_table.dead_trees["=1+1"] > 0


def test_partial_run_is_flagged_with_unobserved_area(landscape, tmp_path, cli):
    transform = make_centred_transform(-119, 37.5)
    scene = write_scene(tmp_path / "a_2020.tif", landscape.bands, transform)
    # The AOI is the scene's 384 x 288 m plus an equal area to its north.
    area = geopandas.GeoSeries(
        [shapely.box(*transform @ (0, 480), *transform @ (640, -480))], crs=CRS
    )
    area.to_file(tmp_path / "area.gpkg")
    run_options = {"store": tmp_path / "store", "name": "a"}
    treecensus.plan(
        "dead-trees", imagery=scene, aoi=tmp_path / "area.gpkg", estimate=False, **run_options
    )
    flags = "--store", run_options["store"], "--name=a"
    assert "no results yet" in cli("report", tmp_path / "r.html", *flags)[1]
    for step in ("mosaic", "infer", "postprocess", "summarize"):
        treecensus.step(step, tiles=["N37W120"], **run_options)
    scene.unlink()

    exit_code, output = cli("report", tmp_path / "r.html", *flags)

    assert (exit_code, "omits N37W119" in output) == (1, True)
    text = ReportParser((tmp_path / "r.html").read_bytes()).text
    assert re.search(r"Partial run\. 1 of its 2 tiles .*: N37W119", text, re.DOTALL)
    assert "the imagery, which can no longer be read" in text
    gaps = pd.read_csv(tmp_path / "r-tables/not-observed.csv")
    assert gaps.share_pct.tolist() == pytest.approx([25, 25, 0, 50, 100], abs=0.2)
    assert gaps.area_ha.iloc[-1] == pytest.approx(2 * 11.0592, rel=2e-3)


def test_report_renders_every_validation_kind(landscape, tmp_path):
    scene = write_scene(tmp_path / "a_2020.tif", landscape.bands)
    for product in ("dead-trees", "tree-cover"):
        treecensus.run(product, imagery=scene, store=tmp_path, name=product)
    trees = shapely.points(*DEFAULT_TRANSFORM @ landscape.dead_px.T)
    plots = [
        shapely.box(*DEFAULT_TRANSFORM @ (left, 400), *DEFAULT_TRANSFORM @ (left + 180, 30))
        for left in (30, 230, 430)
    ]

    def write_reference(name, shapes, **fields):
        geopandas.GeoDataFrame(fields, geometry=shapes, crs=CRS).to_file(tmp_path / f"{name}.gpkg")
        return tmp_path / f"{name}.gpkg"

    snags = np.arange(48, dtype="float32").reshape(1, 6, 8)
    run_options = {"store": tmp_path, "name": "dead-trees"}
    validate(
        "trees", write_reference("t", trees, year=2019 + np.arange(len(trees)) % 2), **run_options
    )
    validate("plots", write_reference("p", plots, count=[3, 9, 1]), **run_options)
    validate(
        "stage", write_reference("s", plots, year=[2020] * 3, dca_code=[11000] * 3), **run_options
    )
    validate(
        "snags",
        write_scene(tmp_path / "snags.tif", snags, DEFAULT_TRANSFORM @ DEFAULT_TRANSFORM.scale(80)),
        unit="per-ha",
        **run_options,
    )
    validate("detection", write_reference("c", shapely.buffer(trees, 4)), tmp_path, "tree-cover")

    assert not any(
        "validate" in setting
        for setting in write_report(tmp_path / "d.html", **run_options).missing.values()
    )
    page = ReportParser((tmp_path / "d.html").read_bytes())
    assert {"Missed (%)", "2019", "Reference (trees per hectare)"} <= page.svg_texts
    assert "not been checked" not in page.text
    write_report(tmp_path / "c.html", tmp_path, "tree-cover")
    assert {"Detected (%)", "30 or more m²"} <= ReportParser(
        (tmp_path / "c.html").read_bytes()
    ).svg_texts


@pytest.mark.parametrize("product", ["dead-trees", "tree-cover"])
def test_report_handles_treeless_and_fully_masked_runs(product, tmp_path):
    scene = write_scene(tmp_path / "a.tif", np.full((4, 100, 100), 90, np.uint8))
    water = write_scene(tmp_path / "water.tif", np.full((1, 100, 100), 80, np.uint8))
    for name, landcover in (("bare", None), ("masked", water)):
        status = treecensus.run(
            product, imagery=scene, store=tmp_path, name=name, landcover=landcover
        )
        write_report(tmp_path / "r.html", tmp_path, name)
        text = ReportParser((tmp_path / "r.html").read_bytes()).text
        assert f"{formatting.format_number(status.totals['observed_ha'])} ha observed" in text
        assert "imagery of unknown date" in text
        assert not re.search(r"\b(nan|None|inf)\b|<NA>", text)
    assert status.totals["observed_ha"] == 0


def test_change_section_requires_compared_map_versions(tmp_path, cli):
    for name, year in (("a", 2019), ("b", 2021), ("c", 2022)):
        bands = make_farmland().bands[:, :, ::-1] if name == "b" else make_farmland().bands
        run_tree_cover(
            scene := write_scene(tmp_path / f"{year}.tif", bands, make_farmland_transform()),
            tmp_path,
            name,
        )
    measure_change(tmp_path / "change", tmp_path / "store", ["a", "c", "b"])
    shutil.move(tmp_path / "store", store := tmp_path / "moved")

    def run_report(name, *flags, out="r.html"):
        return cli("report", tmp_path / out, "--store", store, "--name", name, *flags)

    change_flags, table_path = (
        ("--change", tmp_path / "change"),
        tmp_path / "r-tables/change-series.csv",
    )
    assert run_report("b", *change_flags)[0] == 0
    page = ReportParser((tmp_path / "r.html").read_bytes())
    assert re.search(r"From 2019 to 2022, .* went from ([\d.]+) to \1 ha\.", page.text)
    assert "Each year's map" in page.text
    assert len(pd.read_csv(table_path)) == 3

    treecensus.run("tree-cover", imagery=scene, store=store, name="b")
    for flags, out, message in [
        (change_flags, "r.html", "has changed since"),
        (("--change", tmp_path), "r.html", "not an output directory of this version"),
        ((), "r.pdf", "must be an HTML file"),
    ]:
        exit_code, output = run_report("b", *flags, out=out)
        assert (exit_code, message in output) == (2, True), output
    assert run_report("b")[0] == 0
    assert not table_path.exists()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (91_400_000, "91,400,000"),
        (123.6, "124"),
        (2.5549, "2.55"),
        (0.012345, "0.0123"),
        (7.0, "7"),
    ],
)
def test_format_number_uses_three_digits_or_integer(value, text):
    assert formatting.format_number(value) == text
