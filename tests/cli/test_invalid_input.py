"""Invalid input exits with status 2 and an error message, before anything is written."""

import subprocess
import sys

import numpy as np
import pytest

from testkit.imagery import write_scene

BANDS = np.random.default_rng(0).integers(20, 200, (4, 64, 64), np.uint8)
INVALID_FLAGS = {
    "escaping name": (["--name", "../up"], "run name"),
    "missing model": (["--model", "none.safetensors"], "does not exist"),
    "missing imagery": (["--imagery", "nowhere"], "does not exist"),
    "missing gpu": (["--device", "cuda:63"], "cuda:63 is not available"),
    "unknown runner": (["--runner", "slurm"], "'local', 'dask' or 'argo'"),
}


@pytest.fixture
def run_command(cli, tmp_path):
    store_args = ("--store", tmp_path / "store", "--name", "run")
    return lambda imagery, *flags: cli(
        "run", "dead-trees", "--imagery", imagery, *store_args, *flags
    )


@pytest.mark.parametrize("case", INVALID_FLAGS)
def test_run_rejects_invalid_flag_before_writing(run_command, tmp_path, case):
    flags, expected_message = INVALID_FLAGS[case]
    imagery = write_scene(tmp_path / "a_2020.tif", BANDS)
    exit_code, cli_output = run_command(imagery, *flags)
    assert exit_code == 2
    assert expected_message in cli_output
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ("min_confidance: 0.7", "unknown key `min_confidance` (did you mean `min_confidence`?)"),
        ("compute: {windows_px: 512}", "did you mean `compute.window_px`?"),
        ("min_confidence: 70", "less than or equal to 1"),
        ("year: 2018\nyear: 2020", "year is set twice (line 2)"),
        ("compute: [", "not valid YAML"),
        ("just words", "key: value"),
        ("equal_area_crs: EPSG:3857", "equal-area"),
    ],
)
def test_run_rejects_invalid_config(run_command, tmp_path, config, expected_message):
    (tmp_path / "run.yaml").write_text(config)
    imagery = write_scene(tmp_path / "a.tif", BANDS)
    exit_code, cli_output = run_command(imagery, "--config", tmp_path / "run.yaml")
    assert exit_code == 2
    assert expected_message in cli_output


def test_cli_process_returns_exit_code_and_flushes_output(clean_run):
    command = [sys.executable, "-m", "treecensus", "status", "--store", clean_run.store, "--name"]
    existing_result, missing_result = (
        subprocess.run([*command, name], capture_output=True, text=True)
        for name in ("clean", "other")
    )
    assert (existing_result.returncode, missing_result.returncode) == (0, 2)
    assert existing_result.stdout.endswith("catalog.json\n")
    assert "no run named other" in missing_result.stderr


def test_unknown_run_or_layer_error_lists_valid_choices(cli, clean_run, tmp_path):
    assert cli("status", "--store", clean_run.store, "--name", "other") == (
        2,
        f"Error: {clean_run.store} has no run named other. Available runs: clean.\n",
    )
    store_args = ("--store", clean_run.store, "--name", clean_run.name)
    for layer, filename, hint in (
        ("trees", "a.gpkg", "count-100m"),
        ("crowns", "a.tif", ".gpkg"),
        ("count-30m", "a.csv", ".tif"),
    ):
        exit_code, cli_output = cli("export", layer, tmp_path / filename, *store_args)
        assert (exit_code, hint in cli_output) == (2, True)
    assert not list(tmp_path.iterdir())
