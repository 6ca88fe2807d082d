"""Tests that no user-supplied secret leaks into the store, the logs or the server."""

import base64
import io
import json
import os

import pyarrow.parquet as pq
import pytest
import s3fs

from testkit.imagery import write_scene
from testkit.planet import API_KEY, FakePlanetServer
from testkit.processes import CliProcess
from testkit.programs import find_free_port
from testkit.satellites import FakePlanetScene, ReflectanceLandscape, make_offset_box, to_aoi_string
from testkit.services import serve_in_thread
from treecensus.api.maintenance import prune, verify
from treecensus.products.registry import PRODUCTS

# The tokens of the loopback mock providers contain this marker too.
SECRET_MARKER = "SECRET"
LOGIN, SIGNATURE = f"ana:pass{SECRET_MARKER}word", f"se=2030-01-01&sig={SECRET_MARKER}signature"
AOI_FLAG = "--aoi=-118.51,37.49,-118.49,37.51"


@pytest.fixture
def leak_checker(bucket, tmp_path, monkeypatch):
    """Return a function that runs a command and fails on a secret in its output or the store."""
    keys = [os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    secrets = [SECRET_MARKER, base64.b64encode(LOGIN.encode()).decode(), *keys]
    filesystem = s3fs.S3FileSystem(use_listings_cache=False)

    def run_and_check(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            exit_code, cli_output = CliProcess(*arguments, scratch=tmp_path / "scratch").wait()
        texts = {"the log": cli_output.replace("AWS_SECRET_ACCESS_KEY", "")}
        for path in filesystem.find(bucket):
            content = filesystem.cat_file(path)
            is_parquet = path.endswith(".parquet")
            decoded_content = (
                pq.read_table(io.BytesIO(content)).to_pylist() if is_parquet else content
            )
            texts[path] = f"{path} {decoded_content}"
        for location, text in texts.items():
            for secret in secrets:
                offset = text.find(secret)
                assert offset < 0, f"{location}: {text[max(offset - 200, 0) : offset + 50]}"
        return exit_code, cli_output

    return run_and_check


@pytest.fixture
def private_provider(provider, landscape, tmp_path):
    """Return a provider that requires LOGIN for every request, and SIGNATURE for its files."""

    class AuthenticatingHandler(provider.RequestHandlerClass):
        def send(self, status, *rest):
            credentials = self.headers.get("Authorization", "").removeprefix("Basic ")
            is_authorized = base64.b64decode(credentials).decode() == LOGIN
            unauthorized = 401, b"", {"WWW-Authenticate": "Basic"}
            super().send(*((status, *rest) if is_authorized else unauthorized))

    provider.RequestHandlerClass, provider.tokens = AuthenticatingHandler, [SIGNATURE]
    scene = write_scene(tmp_path / "a_2020.tif", landscape.bands, tiled=True)
    provider.add_raster(
        scene, href=f"{provider.url}/blobs/{scene.name}?{SIGNATURE}", **{"naip:year": "2020"}
    )
    provider.files["/blobs/model.safetensors"] = PRODUCTS["dead-trees"].bundled_model.read_bytes()
    provider.files["/blobs/run.yaml"] = b"landcover: none"
    provider.login_url = provider.url.replace("://", f"://{LOGIN}@")
    return provider


def build_run_arguments(bucket, imagery, *flags):
    return "run", "dead-trees", "--imagery", imagery, "--store", bucket, "--name=run", *flags


def deny_pixel_reads(provider):
    provider.inject_fault = lambda path, start: 403 if path.endswith(".tif") and start else None


def test_url_login_and_signature_do_not_leak(leak_checker, private_provider, bucket):
    def sign_url(name):
        return f"{private_provider.login_url}/blobs/{name}?{SIGNATURE}"

    flags = "--config", sign_url("run.yaml"), "--model", sign_url("model.safetensors"), AOI_FLAG
    command = build_run_arguments(bucket, private_provider.login_url, *flags)
    deny_pixel_reads(private_provider)
    exit_code, cli_output = leak_checker(*command, "--year=2020", TREECENSUS_LOG_FORMAT="json")
    assert (exit_code, "Could not read" in cli_output) == (1, True), cli_output
    private_provider.inject_fault = lambda *_: None
    exit_code, cli_output = leak_checker(*command, "--year=2020")
    assert exit_code == 0, cli_output
    with serve_in_thread(bucket) as server:
        for path in ("/api/runs", "/api/runs/run/tiles/N37W119", "/stac/search", "/metrics"):
            assert SECRET_MARKER not in server.get(path).raise_for_status().text


def test_planetary_computer_tokens_do_not_leak(leak_checker, provider, landscape, bucket, tmp_path):
    provider.add_raster(
        write_scene(tmp_path / "a.tif", landscape.bands, tiled=True), **{"naip:year": "2020"}
    )
    (config := tmp_path / "run.yaml").write_text(json.dumps({"naip": {"url": provider.url}}))
    command = build_run_arguments(
        bucket, "naip", AOI_FLAG, "--year=2020", "--landcover=none", "--config", config
    )
    deny_pixel_reads(provider)
    subscription_key = f"pc{SECRET_MARKER}key"
    assert (
        leak_checker(*command, "--until=mosaic", PC_SDK_SUBSCRIPTION_KEY=subscription_key)[0] == 1
    )
    provider.inject_fault = lambda *_: None
    assert leak_checker(*command, "--until=mosaic")[0] == 0
    assert provider.tokens


def test_planet_key_and_download_tokens_do_not_leak(leak_checker, bucket, tmp_path):
    scenes = [FakePlanetScene("20191010_090000_10_2400", make_offset_box(0, 0, 3600, 3600))]
    with FakePlanetServer(ReflectanceLandscape(), scenes) as planet:
        planet_options = {
            "poll_s": 0.01,
            "settle_s": 0.1,
            "requests_per_s": 1000,
            "min_clip_km2": 0.01,
        }
        settings = {
            "planet": {"url": planet.url} | planet_options,
            "aoi": to_aoi_string(make_offset_box(500, 500, 1500, 1500)),
            "dates": "2019-10-01/2019-10-20",
            "budget_km2": 30,
            "reference": "none",
            "landcover": "none",
        }
        (config := tmp_path / "run.yaml").write_text(json.dumps(settings))
        command = ["run", "tree-cover", "--imagery=planet", "--until=mosaic", "--config", config]
        command += ["--store", bucket, "--name=run"]
        assert leak_checker(*command, PL_API_KEY=f"{API_KEY}WRONG")[0] != 0
        planet.inject_fault = lambda action, _: 403 if action == "download" else None
        assert leak_checker(*command, PL_API_KEY=API_KEY, TREECENSUS_LOG_FORMAT="json")[0] != 0
        planet.inject_fault = lambda *_: None
        assert leak_checker(*command, PL_API_KEY=API_KEY)[0] == 0
        assert len(planet.orders) == 1
    assert verify(bucket).problems == []
    assert not [path for path in prune(bucket, grace_hours=0).files if "planet" in path]


def test_secrets_do_not_leak_in_input_or_connection_errors(leak_checker, bucket, tmp_path):
    closed_address = f"{LOGIN}@127.0.0.1:{(port := find_free_port())}"
    database = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "a", "PGDATABASE": "a"}
    for expected_code, command, variables in (
        (
            1,
            build_run_arguments(bucket, tmp_path),
            {"AWS_SECRET_ACCESS_KEY": f"wrong{SECRET_MARKER}"},
        ),
        (
            2,
            build_run_arguments(
                f"s3://key:one{SECRET_MARKER}/two{SECRET_MARKER}@bucket/store", tmp_path
            ),
            {},
        ),
        (
            1,
            build_run_arguments(
                bucket, f"http://{closed_address}/stac?{SIGNATURE}", AOI_FLAG, "--year=2020"
            ),
            {},
        ),
        (2, build_run_arguments(bucket, f"http://{closed_address}/a.tif", "--runner=dask"), {}),
        (
            1,
            build_run_arguments(
                bucket, bucket, "--runner=argo", f"--cluster=http://{closed_address}"
            ),
            {"ARGO_TOKEN": SECRET_MARKER},
        ),
        (1, ("status", "--store", f"http://{closed_address}/store", "--name=run"), {}),
        (1, ("index", "--store", bucket), database | {"PGPASSWORD": f"pg{SECRET_MARKER}"}),
    ):
        exit_code, cli_output = leak_checker(*command, **variables)
        assert (exit_code, "Traceback" in cli_output) == (expected_code, False), cli_output
