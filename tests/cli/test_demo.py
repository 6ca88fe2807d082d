import re
import shutil

import matplotlib.image
import pystac
import pytest

from treecensus import InputError
from treecensus.cli.demo.workflow import check_outputs


def test_demo_maps_two_tiles_and_writes_figures_and_reports(demo):
    directory, output = demo.directory, demo.output
    detected_count, true_count = map(int, re.search(r"cover (\d+) of the (\d+)", output).groups())
    assert detected_count > 0.7 * true_count > 50
    items = pystac.Catalog.from_file(directory / "store/catalog.json").get_items(recursive=True)
    assert {item.properties.get("treecensus:tile") for item in items} == {
        None,
        "N37W120",
        "N37W119",
    }
    assert matplotlib.image.imread(directory / "demo.png").shape[1] > 1000
    mapped_pct = float(re.search(r"tree_cover_pct +([\d.]+)", output)[1])
    assert 0 < mapped_pct - int(re.search(r"Crowns cover (\d+)%", output)[1]) < 10
    assert matplotlib.image.imread(directory / "tree-cover.png").shape[1] > 1000
    assert "Warning" not in output
    assert "Open the reports" in output
    for report, min_figures in (("report.html", 18), ("tree-cover-report.html", 13)):
        page = (directory / report).read_text(encoding="utf-8")
        assert page.count("<img") >= min_figures
        assert "95 % interval" in page
        assert "<td>analysis." not in page


def test_the_demo_accepts_its_own_outputs_until_one_is_edited(demo, tmp_path):
    directory = shutil.copytree(demo.directory, tmp_path / "demo")
    check_outputs(str(directory), overwrite=False)
    (directory / "change/series.csv").write_text("edited")
    with pytest.raises(InputError, match=r"series\.csv exists"):
        check_outputs(str(directory), overwrite=False)
    check_outputs(str(directory), overwrite=True)
