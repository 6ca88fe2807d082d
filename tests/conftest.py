import io
import os
import socket
import uuid
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import rasterio
import s3fs
import stamina
from moto.server import ThreadedMotoServer

import treecensus
from testkit.imagery import write_four_tiles, write_scene
from testkit.servers import FakeStacProvider
from treecensus.cli.demo.landscape import generate_landscape
from treecensus.cli.main import main
from treecensus.runtime import configure_allocator

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CPL_AWS_AUTODETECT_EC2="NO",
    HF_HUB_OFFLINE="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    PROJ_NETWORK="OFF",
)
configure_allocator()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _loopback_only():
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **options):
        assert host in ("127.0.0.1", "localhost", None), f"a test tried to reach {host}"
        return resolve(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        stamina.set_testing(True, attempts=5, cap=True)  # the same retries, without backoff
        yield


@pytest.fixture(scope="session")
def data_directory():
    """Directory of real datasets, from TREECENSUS_DATA."""
    if "TREECENSUS_DATA" not in os.environ:
        pytest.skip("TREECENSUS_DATA is not set")
    return Path(os.environ["TREECENSUS_DATA"])


@pytest.fixture(scope="session")
def landscape():
    return generate_landscape(480, 640, seed=3)


@pytest.fixture(scope="session")
def clean_run(landscape, tmp_path_factory):
    """A completed run on `landscape` as one plain GeoTIFF within one tile. Read-only."""
    directory = tmp_path_factory.mktemp("clean")
    imagery = write_scene(directory / "images" / "m_scene_20200715.tif", landscape.bands)
    return treecensus.run("dead-trees", imagery=imagery, store=directory / "store", name="clean")


@pytest.fixture(scope="session")
def four_tile_imagery(tmp_path_factory):
    """Directory of imagery in four tiles: real NAIP if available, otherwise synthetic."""
    if directory := os.environ.get("TREECENSUS_DATA"):
        paths = sorted(Path(directory, "naip-dead-trees/val/images").glob("*.tif"))[::17]
        images = list(map(_read_pixels, paths))
    else:
        images = [generate_landscape(320, 320, seed=seed).bands for seed in range(5)]
    return write_four_tiles(tmp_path_factory.mktemp("four"), images)


def _read_pixels(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


@pytest.fixture(scope="session")
def four_tile_run(four_tile_imagery, tmp_path_factory):
    """Status of a local run on `four_tile_imagery`."""
    store = tmp_path_factory.mktemp("store")
    return treecensus.run("dead-trees", imagery=four_tile_imagery, store=store, name="local")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The output directory and console output of `treecensus demo`. Read-only."""
    directory, output = tmp_path_factory.mktemp("demo"), io.StringIO()
    with (
        chdir(directory),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as exit_info,
    ):
        main(["demo"])
    assert exit_info.value.code == 0, output.getvalue()
    return SimpleNamespace(directory=directory / "treecensus-demo", output=output.getvalue())


@pytest.fixture
def cli(capsys):
    """Function that runs the CLI and returns its exit code and combined output."""

    def run_cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_cli


@pytest.fixture(scope="session")
def _s3_server():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(_s3_server, monkeypatch):
    """The URL of an empty bucket on a local S3 server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", _s3_server)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir(name := f"b{uuid.uuid4().hex}")
    return f"s3://{name}"


@pytest.fixture
def provider(monkeypatch):
    with FakeStacProvider() as server:
        monkeypatch.setenv("PC_SDK_SAS_URL", f"{server.url}/token")
        yield server
