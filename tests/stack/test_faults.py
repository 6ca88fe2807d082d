"""Fault injection on a real S3 server: kills, full disks, concurrent runs and outages.

TREECENSUS_SOAK=1 runs 100 kills instead of 3, and more cases of every other test.
TREECENSUS_SMALL_DISK names an empty tmpfs of up to 64 MiB for the scratch tests to fill.
"""

import hashlib
import itertools
import json
import os
import posixpath
import random
import re
import shutil
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest
import rasterio
import s3fs

from testkit.imagery import make_centred_transform, write_scene
from testkit.processes import CliProcess, make_inference_nondeterministic
from testkit.proxy import FAULTS, FaultInjectingProxy
from treecensus.api.maintenance import prune, verify
from treecensus.errors import StorageError
from treecensus.io.store import Store, read_input

SOAK = bool(os.environ.get("TREECENSUS_SOAK"))
PRODUCTS = ("dead-trees", "tree-cover")
# Two scenes in one tile, far enough apart to need two raster parts, and two that overlap on the
# tile border.
SCENE_CENTRES = {"a": (-118.5, 37.5), "b": (-118.1, 37.9), "c": (-119, 37.5), "d": (-118.999, 37.5)}


def parametrize_seeds(default_count, soak_count):
    return pytest.mark.parametrize("seed", range(soak_count if SOAK else default_count))


class FaultHarness:
    """A bucket with imagery, and each product's requests and results in a fault-free run."""

    def __init__(self, bucket, scratch):
        self.bucket, self.scratch, self.filesystem = bucket, scratch, s3fs.S3FileSystem()
        self.endpoint, self._baselines = os.environ["AWS_ENDPOINT_URL"], {}

    def make_store_url(self):
        return f"{self.bucket}/{uuid.uuid4().hex}"

    def start_run(self, product, store, *flags, proxy=None, imagery=None, **options):
        store_args = "--imagery", imagery or f"{self.bucket}/in", "--store", store, "--name=run"
        options = {"scratch": self.scratch, "endpoint": proxy and proxy.url} | options
        return CliProcess("run", product, *store_args, "--threads=1", *flags, **options)

    def complete_run(self, *arguments, **options):
        exit_code, cli_output = self.start_run(*arguments, **options).wait()
        assert exit_code == 0, cli_output

    def get_baseline(self, product, *flags):
        if (product, flags) not in self._baselines:
            with FaultInjectingProxy(self.endpoint) as proxy:
                self.complete_run(product, store := self.make_store_url(), *flags, proxy=proxy)
            self._baselines[product, flags] = proxy.log, self.collect_checksums(store)
        return self._baselines[product, flags]

    def read_verified_files(self, store):
        """Return all file contents, after checking every STAC document's checksums and links."""
        root = store.removeprefix("s3://")
        self.filesystem.invalidate_cache()
        paths = self.filesystem.find(root)
        contents = {
            path[len(root) + 1 :]: content
            for path, content in (self.filesystem.cat(paths) if paths else {}).items()
        }
        for path in (path for path in contents if path.endswith(".json")):
            document = json.loads(contents[path])
            if "stac_version" in document:
                for asset in document.get("assets", {}).values():
                    if "file:checksum" in asset:
                        digest = hashlib.sha256(contents[resolve_href(path, asset)]).hexdigest()
                        assert asset["file:checksum"] == f"1220{digest}", path
                for link in document["links"]:
                    if link["rel"] in ("child", "item", "derived_from"):
                        assert resolve_href(path, link) in contents, path
        return contents

    def collect_checksums(self, store):
        """Return the checksum of every asset reachable from the catalog, by item and asset."""
        contents, checksums = self.read_verified_files(store), {}
        pending = ["catalog.json"] if "catalog.json" in contents else []
        while pending:
            document = json.loads(contents[path := pending.pop()])
            pending += [
                resolve_href(path, link)
                for link in document["links"]
                if link["rel"] in ("child", "item")
            ]
            for name, asset in document["assets"].items() if "geometry" in document else ():
                checksums[document["id"], name] = asset.get("file:checksum")
        return checksums

    def assert_resumes(self, product, store):
        self.read_verified_files(store)
        self.complete_run(product, store)
        assert self.collect_checksums(store) == self.get_baseline(product)[1]
        assert list(self.scratch.glob("treecensus-task-*/")) == []


def resolve_href(path, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link["href"]))


@pytest.fixture(scope="module")
def harness(_seaweedfs, landscape, tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    for index, (name, centre) in enumerate(SCENE_CENTRES.items()):
        bands = landscape.bands[:, 70 * index :][:, :240, :480]
        write_scene(
            directory / f"in/{name}_2020.tif", bands, make_centred_transform(*centre), tiled=True
        )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _seaweedfs.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir(name := f"b{uuid.uuid4().hex}")
        s3fs.S3FileSystem().put(f"{directory}/in/", f"{name}/in/", recursive=True)
        yield FaultHarness(f"s3://{name}", directory / "scratch")


@pytest.fixture
def proxy(harness):
    with FaultInjectingProxy(harness.endpoint) as server:
        yield server


def kill_at_request(proxy, command, is_counted, request_index, kill_mode):
    """Kill `command` before, during or after a request, or `kill_mode` seconds after it."""
    counter, matches = itertools.count(), []

    def inject_fault(exchange):
        if not (is_counted(exchange) and next(counter) == request_index):
            return None
        matches.append(exchange)
        if isinstance(kill_mode, float):
            threading.Timer(kill_mode, command.kill).start()
            return None
        command.kill()
        return kill_mode

    proxy.inject_fault = inject_fault
    exit_code, cli_output = command.wait()
    assert exit_code == -signal.SIGKILL, cli_output
    return matches[0]


@parametrize_seeds(3, 100)
def test_killed_run_resumes_to_identical_results(harness, proxy, seed, record_property):
    rng, product, store = random.Random(seed), PRODUCTS[seed % 2], harness.make_store_url()
    # Half of the kills target writes, which are a quarter of all requests.
    methods = ("PUT",) if seed % 4 < 2 else ("PUT", "GET", "HEAD")
    request_count = sum(exchange.method in methods for exchange in harness.get_baseline(product)[0])
    request_index = rng.randrange(request_count - (2 if len(methods) == 1 else 12))
    delays = [rng.uniform(0, 0.02)] if request_index < 0.8 * request_count else []
    kill_mode = rng.choice(["timeout", "cut-request", "lost-reply", *delays])
    command = harness.start_run(product, store, proxy=proxy)
    killed_request = kill_at_request(
        proxy, command, lambda exchange: exchange.method in methods, request_index, kill_mode
    )
    record_property("killed", f"{kill_mode} {killed_request.method} {killed_request.path}")
    harness.assert_resumes(product, store)
    if seed % 10 == 0:
        prune(store, delete=True, grace_hours=0)
        assert verify(store).problems == []


def make_fault_injector(rng, probability, kinds=FAULTS, predicate=lambda _: True):
    weights = [0.1 if kind == "timeout" and len(kinds) > 1 else 1 for kind in kinds]
    injected_faults = []

    def inject_fault(exchange):
        if predicate(exchange) and rng.random() < probability:
            injected_faults.append(kind := rng.choices(kinds, weights)[0])
            return kind
        return None

    return inject_fault, injected_faults


@parametrize_seeds(1, 12)
def test_transient_faults_do_not_change_results(harness, proxy, seed, record_property):
    product, store = PRODUCTS[seed % 2], harness.make_store_url()
    proxy.inject_fault, injected_faults = make_fault_injector(random.Random(seed), 0.06)
    exit_code, cli_output = harness.start_run(product, store, proxy=proxy).wait()
    record_property("faults", f"{len(injected_faults)} exit {exit_code}")
    assert len(injected_faults) > 5
    assert exit_code == 0, cli_output
    assert harness.collect_checksums(store) == harness.get_baseline(product)[1]


OUTAGES = {
    "imagery-truncated": ("cut-reply", "GET", "/in/c_2020.tif", 1),
    "energy-503": ("503", "GET", "/energy-", 0),
    "upload-truncated": ("cut-request", "PUT", "/crowns.", 0),
    "imagery-503": ("503", "GET", "/in/b_2020.tif", 1),
    "imagery-503-in-planning": ("503", "GET", "/in/b_2020.tif", 0),
    "imagery-timeout": ("timeout", "GET", "/in/b_2020.tif", 1),
    "imagery-head-503": ("503", "HEAD", "/in/a_2020.tif", 1),
    "mosaic-truncated": ("cut-reply", "GET", "/imagery-002", 0),
    "mosaic-head-503": ("503", "HEAD", "/imagery-001", 0),
    "table-truncated": ("cut-reply", "GET", "/crowns.", 0),
    "record-503": ("503", "GET", "/output.json", 3),
    "record-response-lost": ("lost-reply", "PUT", "/output.json", 0),
    "listing-truncated": ("cut-reply", "GET", "list-type", 8),
    "item-put-503": ("503", "PUT", "/runs/run/infer/", 0),
    "all-requests-503": ("503", "", "/", 120),
}


@pytest.mark.parametrize("outage", list(OUTAGES)[: None if SOAK else 2])
def test_persistent_fault_fails_run_without_corrupting_results(harness, proxy, outage):
    (kind, method, path, skip_count), counter = OUTAGES[outage], itertools.count()

    def is_targeted(exchange):
        return method in exchange.method and path in exchange.path and next(counter) >= skip_count

    proxy.inject_fault, injected_faults = make_fault_injector(
        random.Random(), 1, [kind], is_targeted
    )
    exit_code, cli_output = harness.start_run(
        "dead-trees", store := harness.make_store_url(), proxy=proxy
    ).wait()
    assert injected_faults
    assert "Traceback" not in cli_output, cli_output
    # A write whose response was lost still succeeded, and the run can detect that.
    assert (exit_code, "Could not" in cli_output) == (
        (0, False) if kind == "lost-reply" else (1, True)
    )
    baseline = harness.get_baseline("dead-trees")[1]
    assert all(
        baseline.get(asset, checksum) == checksum
        for asset, checksum in harness.collect_checksums(store).items()
    )
    harness.assert_resumes("dead-trees", store)


@pytest.mark.parametrize("probability", [0.1, 0.3, 0.6, 1] if SOAK else [0.3])
def test_gdal_http_faults_do_not_change_results(harness, provider, probability):
    provider.requires_signature = False
    for file in sorted((harness.scratch.parent / "in").iterdir()):
        provider.add_raster(file, **{"naip:year": "2020"})
    with FaultInjectingProxy(provider.url) as proxy:
        for item in provider.items:
            (asset,) = item["assets"].values()
            asset["href"] = asset["href"].replace(provider.url, proxy.url)
        flags = "--aoi=-119.1,37.4,-118,38", "--year=2020", "--landcover=none"
        harness.complete_run(
            "dead-trees", baseline_store := harness.make_store_url(), *flags, imagery=provider.url
        )
        proxy.inject_fault, injected_faults = make_fault_injector(
            random.Random(1), probability, ["503", "cut-reply", "timeout"]
        )
        store = harness.make_store_url()
        exit_code, cli_output = harness.start_run(
            "dead-trees", store, *flags, imagery=provider.url
        ).wait()
        assert injected_faults
        assert exit_code == (probability == 1) or (exit_code == 1 and probability > 0.5), cli_output
        proxy.inject_fault = lambda _: None
        harness.complete_run("dead-trees", store, *flags, imagery=provider.url)
    assert harness.collect_checksums(store) == harness.collect_checksums(baseline_store)


@pytest.fixture
def limited_scratch_disk(harness):
    """Yield a function from `free_bytes` to CliProcess options that limit scratch space to it."""
    if not (disk := os.environ.get("TREECENSUS_SMALL_DISK")):
        yield lambda free_bytes: {"max_file_bytes": free_bytes}
        return
    assert shutil.disk_usage(disk).total <= 2**26
    filler_path = Path(disk, "filler")

    def fill_disk(free_bytes):
        filler_path.unlink(missing_ok=True)
        filler_path.write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
        return {"scratch": disk}

    yield fill_disk
    assert list(Path(disk).glob("treecensus-*")) == []
    filler_path.unlink()


@parametrize_seeds(1, 10)
def test_full_scratch_disk_fails_cleanly_and_resumes(harness, limited_scratch_disk, seed):
    product, store = PRODUCTS[seed % 2], harness.make_store_url()
    free_bytes = [200_000, 12_000, 5_000, 2_000, 60_000, 300, 300_000, 6_000, 20_000, 9_000][seed]
    exit_code, cli_output = harness.start_run(
        product, store, **limited_scratch_disk(free_bytes)
    ).wait()
    assert (exit_code, "TMPDIR" in cli_output, "Traceback" in cli_output) == (1, True, False), (
        cli_output
    )
    harness.assert_resumes(product, store)


def test_export_on_full_disk_is_atomic(harness, limited_scratch_disk, tmp_path):
    harness.complete_run("dead-trees", store := harness.make_store_url())
    store_args, exit_codes = ("--store", store, "--name=run", "--tile=N37W120"), []
    for free_bytes in (2**23, *(range(20_000, 1_500_000, 70_000) if SOAK else (20_000, 250_000))):
        output_path = tmp_path / f"{free_bytes}.tif"
        options = {"scratch": harness.scratch} | limited_scratch_disk(free_bytes)
        command = CliProcess("export", "mosaic", output_path, *store_args, **options)
        exit_code, cli_output = command.wait()
        assert (exit_code == 0, "Traceback" in cli_output) == (output_path.exists(), False), (
            cli_output
        )
        if not exit_code:
            with (
                rasterio.open(output_path) as dataset,
                rasterio.open(tmp_path / f"{2**23}.tif") as reference,
            ):
                assert (dataset.read() == reference.read()).all(), free_bytes
        exit_codes.append(exit_code)
    assert set(exit_codes) == {0, 1}


@parametrize_seeds(1, 8)
def test_concurrent_identical_runs_both_succeed(harness, seed):
    product, store = PRODUCTS[seed % 2], harness.make_store_url()
    first = harness.start_run(product, store)
    time.sleep(seed // 2 * 0.1)
    for command in (harness.start_run(product, store), first):
        exit_code, cli_output = command.wait()
        assert exit_code == 0, cli_output
    assert harness.collect_checksums(store) == harness.get_baseline(product)[1]
    assert verify(store).problems == []


def test_concurrent_runs_with_different_outputs_commit_only_one(harness, proxy):
    barrier = threading.Barrier(2)

    def wait_at_barrier(exchange):
        # Both runs upload their files before either writes its output record.
        if exchange.method == "PUT" and re.search("infer/N37W120/.*/output", exchange.path):
            barrier.wait(60)

    proxy.inject_fault, store = wait_at_barrier, harness.make_store_url()
    commands = [
        harness.start_run("dead-trees", store, proxy=proxy, prepare=make_inference_nondeterministic)
        for _ in "ab"
    ]
    assert [command.wait()[0] for command in commands] == [0, 0]
    paths = "\n".join(harness.read_verified_files(store))
    assert len(re.findall("N37W120/.*/energy", paths)) == 2
    assert paths.count("/postprocess/N37W120-") == 1
    assert verify(store).problems == []


AOI_FLAGS = ("--aoi=-119.1,37.4,-118.4,37.6",)


@parametrize_seeds(1, 8)
def test_killed_replan_never_mixes_or_loses_results(harness, proxy, seed):
    harness.complete_run("dead-trees", store := harness.make_store_url())
    initial_files = harness.read_verified_files(store)
    _, baseline = harness.get_baseline("dead-trees")
    command = harness.start_run("dead-trees", store, *AOI_FLAGS, proxy=proxy)

    def is_publishing(exchange):
        return exchange.method == "PUT" and exchange.path.endswith("/collection.json")

    kill_at_request(proxy, command, is_publishing, (seed + 4) % 7, "timeout")
    assert harness.collect_checksums(store) in (baseline, {})
    data = {path: content for path, content in initial_files.items() if path.startswith("data/")}
    assert data.items() <= harness.read_verified_files(store).items()
    proxy.inject_fault = lambda _: None
    proxy.log.clear()
    harness.complete_run("dead-trees", store, proxy=proxy)
    assert not [
        exchange for exchange in proxy.log if exchange.method == "PUT" and "/data/" in exchange.path
    ]
    assert harness.collect_checksums(store) == baseline


@parametrize_seeds(1, 6)
def test_concurrent_runs_with_same_name_converge_to_one_plan(harness, seed):
    store, choices = harness.make_store_url(), [(), AOI_FLAGS][:: 1 if seed % 2 else -1]
    for command in [harness.start_run("dead-trees", store, *flags) for flags in choices]:
        assert command.wait()[0] == 0
    assert harness.collect_checksums(store) in [
        harness.get_baseline("dead-trees", *flags)[1] for flags in choices
    ]
    assert verify(store, quick=True).problems == []


def test_run_requests_only_its_own_bucket(harness):
    buckets = {
        re.split("[/?]", exchange.path)[1] for exchange in harness.get_baseline("dead-trees")[0]
    }
    assert buckets == {harness.bucket.removeprefix("s3://")}


def test_noop_rerun_reads_each_record_once(harness, proxy):
    harness.complete_run("dead-trees", store := harness.make_store_url())
    for runner in ("local", "dask"):
        proxy.log.clear()
        harness.complete_run("dead-trees", store, f"--runner={runner}", proxy=proxy)
        records = [
            exchange.path
            for exchange in proxy.log
            if re.search("/N37.*/output.json", exchange.path)
        ]
        assert len(records) == len(set(records)) == 6
        assert {exchange.method for exchange in proxy.log} == {"GET", "HEAD"}


@pytest.fixture
def proxied_store(harness, proxy, monkeypatch):
    """Yield a store that this process accesses through the fault-injection proxy."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    s3fs.S3FileSystem.clear_instance_cache()
    yield Store(harness.make_store_url())
    s3fs.S3FileSystem.clear_instance_cache()


def test_503_raises_storage_error_without_nested_retries(proxied_store, proxy):
    proxied_store.write("config.yaml", b"year: 2020")
    proxy.inject_fault = lambda _: "503"
    for read in (
        lambda: read_input(proxied_store.get_href("config.yaml"), "config"),
        lambda: proxied_store.read("a"),
    ):
        proxy.log.clear()
        with pytest.raises(StorageError):
            read()
        assert proxy.request_count == 5


def test_multipart_transfer_survives_truncated_part_and_lost_response(
    proxied_store, proxy, tmp_path
):
    (file := tmp_path / "large").write_bytes(content := bytes(range(256)) * 410_000)
    faults = {"PUT": iter(["cut-request"]), "POST": iter(["lost-reply"])}
    proxy.inject_fault = lambda exchange: (
        next(faults.get(exchange.method, iter(())), None) if "uploadId" in exchange.path else None
    )
    proxied_store.upload(file, "large")
    assert [next(remaining, None) for remaining in faults.values()] == [None, None]
    faults["GET"] = iter([None, "cut-reply", "503"])
    proxy.inject_fault = lambda exchange: (
        next(faults["GET"], None) if exchange.method == "GET" else None
    )
    proxied_store.download("large", download_path := tmp_path / "copy")
    assert download_path.read_bytes() == content
