import pytest

from treecensus.config import load_config
from treecensus.errors import InputError
from treecensus.products.dead_trees.config import DeadTreesConfig

CONFIG_YAML = """
imagery: forêt
store: out
name: 2020_06
year: 2020
model:
aoi: [-119, 37, -118.5, 38]
compute:
  threads: 3
  workers: 4
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_config_file_per_key(tmp_path, encoding):
    (tmp_path / "run.yaml").write_text(CONFIG_YAML, encoding, newline="\r\n")
    flags = {
        "year": 2018,
        "store": None,
        "compute": {"workers": 1, "threads": None},
        "naip": {"provider": None},
    }
    config = load_config(DeadTreesConfig, tmp_path / "run.yaml", flags)
    assert (config.imagery, config.store, config.name, config.year) == (
        "forêt",
        "out",
        "2020_06",
        2018,
    )
    assert (config.aoi, config.model) == ("-119,37,-118.5,38", None)
    assert (config.compute.threads, config.compute.workers) == (3, 1)


def test_config_accepts_flag_style_and_dotted_keys(tmp_path):
    text = "Imagery: in\nstore: out\nname: a\nmin-area-m2: 3\n"
    text += "compute.window-px: 99\nCompute:\n  Threads: 3"
    (tmp_path / "run.yaml").write_text(text)
    config = load_config(DeadTreesConfig, tmp_path / "run.yaml", {})
    assert (config.imagery, config.min_area_m2) == ("in", 3)
    assert (config.compute.window_px, config.compute.threads) == (99, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"year: 2018\nYear: 2020", "`year` is set twice"),
        (b"compute: {threads: 1}\ncompute.threads: 2", "`threads` is set twice"),
        (b"compute: fast\ncompute.threads: 2", "`compute` is set twice"),
        (b"year.first: 2018", "unknown key `year.first`"),
        (b"imagery: for\xeat", "UTF-8"),
        (b"year: !!int soon", "not valid YAML"),
    ],
)
def test_ambiguous_or_malformed_config_is_rejected(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(DeadTreesConfig, tmp_path / "run.yaml", {})
