"""Server fixtures and helpers for tests of the dashboard and the STAC API."""

import os
import re
import shutil
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn

import treecensus
from testkit.imagery import make_centred_transform, write_scene
from testkit.programs import ROOT, find_free_port, run_program, start_program, wait_until
from treecensus.pipeline.heartbeat import Attempt, get_attempts_prefix
from treecensus.pipeline.prices import PriceConfig
from treecensus.server.app import create_app
from treecensus.server.middleware import AccessConfig

# A scene name with markup that takes effect if a page fails to escape it.
HTML_SCENE_NAME = "<img src=x onerror=document.title=1>_2020"
PRICES = PriceConfig(cpu_hour=3600, gpu_hour=0)


def populate_store(directory, bands):
    """Create the runs `good`, with superseded first results, and `mixed`, with a failed tile."""
    write_scene(directory / "good/east_20200715.tif", bands, make_centred_transform(-118.5, 37.5))
    shutil.copytree(directory / "good", directory / "mixed")
    truncated_path = write_scene(
        directory / f"mixed/{HTML_SCENE_NAME}.tif", bands, make_centred_transform(-119.5, 37.5)
    )
    truncated_path.write_bytes(
        truncated_path.read_bytes()[: truncated_path.stat().st_size * 9 // 10]
    )
    store_arguments = {"store": directory / "store"}
    good_arguments = {
        "imagery": directory / "good",
        "name": "good",
        "copy_imagery": True,
        **store_arguments,
    }
    treecensus.run("dead-trees", min_area_m2=40, **good_arguments)
    treecensus.run("dead-trees", **good_arguments)
    treecensus.run("dead-trees", imagery=directory / "mixed", name="mixed", **store_arguments)
    return directory / "store"


@pytest.fixture(scope="session")
def store(landscape, tmp_path_factory):
    """Session-wide store created by `populate_store`. Read-only."""
    return populate_store(tmp_path_factory.mktemp("served"), landscape.bands)


@contextmanager
def serve_in_thread(store, access=None, **options):
    """Start the server in a thread of this process, and yield an HTTP client."""
    app = create_app(str(store), access or AccessConfig(), prices=PRICES, **options)
    server = uvicorn.Server(uvicorn.Config(app, port=(port := find_free_port()), log_config=None))
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started, 30)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def build_cli_command(*arguments):
    return sys.executable, "-m", "treecensus", *arguments


@contextmanager
def serve_in_subprocess(store, *flags, **options):
    """Start `treecensus serve` and yield an HTTP client; GDAL would deadlock in-process."""
    url = f"http://127.0.0.1:{(port := find_free_port())}"

    def is_ready():
        assert process.poll() is None
        try:
            return httpx.get(f"{url}/healthz").is_success
        except httpx.TransportError:
            return False

    with start_program(
        *build_cli_command("serve", "--store", store, "--port", port, *flags), **options
    ) as process:
        wait_until(is_ready, 120)
        with httpx.Client(base_url=url, timeout=60) as client:
            yield client


class PostgresServer:
    """A real PostgreSQL server that can be stopped and restarted."""

    def __enter__(self):
        # Avoid pytest's temporary directory, which only its owner can access.
        self._directory, self._port = Path(tempfile.mkdtemp(prefix="treecensus-")), find_free_port()
        self.start()
        return self

    def start(self):
        self._process_context = start_program(
            ROOT / "infra/local/database", self._directory, self._port
        )
        self._process = self._process_context.__enter__()
        wait_until(self._is_ready, 120)

    def _is_ready(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        if not (file := self._directory / "env").exists():
            return False
        self.env = dict(re.findall(r"export (\w+)=(.*)", file.read_text()))
        return run_program("pg_isready", env=os.environ | self.env)[0] == 0 and len(self.env) == 5

    def stop(self):
        self._process.send_signal(2)
        self._process.wait()
        self._process_context.__exit__(None, None, None)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)


def add_attempt(run, tile, step, started, heartbeat_time, key="0", **fields):
    """Write the attempt record of a four-core worker."""
    attempt = Attempt(started=started, beat=heartbeat_time, worker="worker", cores=4, **fields)
    name = f"{tile}-{step}-{key}-{started.timestamp() * 1e6:.0f}"
    run.store.write(f"{get_attempts_prefix(run)}/{name}.json", attempt.model_dump_json().encode())


@contextmanager
def open_browser_page(width=1360, height=800):
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "chromium is not on PATH"
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        yield browser.new_page(viewport={"width": width, "height": height})
        browser.close()
