"""Tests of runs whose imagery and store are on a real S3 server."""

import pytest
import s3fs

import treecensus
from testkit.results import assert_same_crowns


@pytest.mark.parametrize("runner", ["local", "dask"])
def test_s3_run_matches_local_run(bucket, four_tile_imagery, four_tile_run, runner):
    s3fs.S3FileSystem().put(f"{four_tile_imagery}/", f"{bucket}/imagery/", recursive=True)
    result = treecensus.run(
        "dead-trees", imagery=f"{bucket}/imagery", store=bucket, name="run", runner=runner
    )
    assert (result.state, len(result.tiles)) == ("complete", 4)
    assert result.totals == four_tile_run.totals
    assert_same_crowns(four_tile_run, result)


def test_wrong_s3_secret_fails_without_printing_secret(bucket, four_tile_imagery, cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    s3fs.S3FileSystem.clear_instance_cache()
    exit_code, cli_output = cli(
        "run", "dead-trees", "--imagery", four_tile_imagery, "--store", bucket, "--name=a"
    )
    assert exit_code == 1
    assert f"Could not read {bucket}/catalog.json" in cli_output
    assert "wrong-secret" not in cli_output
