"""Thread pools, and the state that belongs to one call and not to the process."""

import base64
import platform
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import rasterio
from rasterio.errors import NotGeoreferencedWarning

import treecensus
from testkit.imagery import write_scene
from treecensus import runtime
from treecensus.runtime import prefetch_map


def test_prefetch_is_lazy_ordered_and_bounded():
    inputs = count()
    results = prefetch_map(str, inputs, 3)
    assert next(inputs) == 0
    assert [next(results), next(results)] == ["1", "2"]
    assert next(inputs) == 2 + 2 * 3


def test_closing_prefetch_waits_for_running_items_and_cancels_the_rest():
    started, finished, running = [], [], threading.Semaphore(0)

    def process_item(item):
        started.append(item)
        if item:
            running.release()
            threading.Event().wait(0.3)
        finished.append(item)

    results = prefetch_map(process_item, count(), 2)
    next(results)
    assert running.acquire(timeout=10)
    assert running.acquire(timeout=10)
    results.close()
    assert sorted(started) == sorted(finished) == [0, 1, 2]


def test_runs_do_not_share_a_host_login(provider, landscape, tmp_path):
    requests, both_planned = set(), threading.Barrier(2, timeout=60)

    class RecordingHandler(provider.RequestHandlerClass):
        def send(self, *response):
            if self.path.endswith(".tif"):
                login = self.headers.get("Authorization", "").removeprefix("Basic ")
                requests.add((self.path, base64.b64decode(login).decode()))
            super().send(*response)

    def run_year(year, login="", **callbacks):
        return treecensus.run(
            "dead-trees",
            imagery=provider.url.replace("//", f"//{login}"),
            aoi="-118.51,37.49,-118.49,37.51",
            year=year,
            landcover="none",
            store=tmp_path / f"store-{year}",
            name="a",
            **callbacks,
        ).state

    provider.RequestHandlerClass, provider.requires_signature = RecordingHandler, False
    for year in (2016, 2018, 2020):
        scene = write_scene(tmp_path / f"{year}.tif", landscape.bands[:, :96, :96], tiled=True)
        provider.add_raster(scene, datetime=f"{year}-07-01T00:00:00Z", **{"naip:year": str(year)})
    with ThreadPoolExecutor(1) as pool:
        first_run = pool.submit(run_year, 2016, "ana:a@", on_plan=lambda *_: both_planned.wait())
        assert run_year(2018, "bob:b@", on_plan=lambda *_: both_planned.wait()) == "complete"
        assert first_run.result() == "complete"
    assert run_year(2020) == "complete"
    assert requests == {
        ("/blobs/2016.tif", "ana:a"),
        ("/blobs/2018.tif", "bob:b"),
        ("/blobs/2020.tif", ""),
    }


def test_georeference_warning_is_ignored_only_during_a_call(tmp_path):
    path = tmp_path / "plain.tif"
    with rasterio.open(path, "w", "GTiff", 64, 64, 4, dtype="uint8"):
        pass
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NotGeoreferencedWarning)
        with pytest.raises(treecensus.InputError):
            treecensus.plan("dead-trees", imagery=path, store=tmp_path / "store", name="a")
        assert caught == []
        rasterio.open(path).close()
        assert [warning.category for warning in caught] == [NotGeoreferencedWarning]


def test_only_the_command_configures_the_allocator(landscape, tmp_path, cli, monkeypatch):
    calls = []
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", ""))
    libc = SimpleNamespace(mallopt=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(runtime, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    imagery = write_scene(tmp_path / "scene.tif", landscape.bands[:, :96, :96])
    treecensus.plan("dead-trees", imagery=imagery, store=tmp_path / "s", name="a", estimate=False)
    treecensus.step("mosaic", tmp_path / "s", "a")
    assert calls == []
    assert cli("step", "mosaic", "--store", tmp_path / "s", "--name", "a")[0] == 0
    assert len(calls) == 3
