import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import pytest

from testkit.results import snapshot_mtimes
from treecensus.errors import InputError, StorageError
from treecensus.io.store import Store, restore_secrets, strip_secrets


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return Store(
        str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("bucket")
    )


def test_store_sees_files_written_by_another_instance(store):
    assert (store.read("a/b.json"), store.exists("a/b.json"), store.list_sizes("a")) == (
        None,
        False,
        {},
    )
    Store(store.url).write("a/b.json", b"123")
    assert (store.read("a/b.json"), store.exists("a/b.json"), store.list_sizes("a")) == (
        b"123",
        True,
        {"b.json": 3},
    )


def test_concurrent_create_succeeds_exactly_once(store):
    contents = [f"worker {index}".encode() for index in range(8)]
    # moto's conditional write is not atomic, so only the local store is tested concurrently.
    with ThreadPoolExecutor(8 if store.is_local else 1) as pool:
        results = list(pool.map(lambda content: store.create("a/claim", content), contents))
    assert sum(results) == 1
    assert store.read("a/claim") == contents[results.index(True)]
    assert store.create("a/claim", contents[results.index(True)])  # retry after a lost response
    assert list(store.list_sizes("a")) == ["claim"]


def test_full_disk_preserves_old_file_and_removes_temporary_file(tmp_path, monkeypatch):
    def copy_until_disk_full(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    store = Store(str(tmp_path))
    store.write("a.bin", b"old")
    monkeypatch.setattr(shutil, "copyfile", copy_until_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        store.upload(tmp_path / "a.bin", "a.bin")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a.bin", b"old")]


def test_memory_file_readers_have_independent_positions(tmp_path):
    (store := Store(f"memory://{tmp_path.name}")).write("file", b"abcdef")
    with store.open("file") as first, store.open("file") as second:
        assert [first.read(2), second.read(3), first.read(2)] == [b"ab", b"abc", b"cd"]


@pytest.mark.parametrize("path", ["../a", "a/../../b", "..", "a\\..\\..\\b"])
def test_store_rejects_path_traversal(tmp_path, path):
    store = Store(str(tmp_path / "store"))
    for action in (
        store.read,
        store.list_sizes,
        store.remove,
        lambda path: store.overwrite(path, b""),
    ):
        with pytest.raises(InputError, match="not a path within"):
            action(path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text", ["../up", "/root", "a/b", "a\\b", ".", "a\n", "$(id)", "{{a}}", ""]
)
def test_run_and_tile_names_reject_path_traversal(clean_run, cli, tmp_path, text):
    directory, flags = Path(clean_run.store).parent, ("--store", clean_run.store)
    initial_snapshot = snapshot_mtimes(directory)
    for command in (
        ("run", "dead-trees", "--imagery", directory / "images", f"--name={text}"),
        ("status", f"--name={text}"),
        ("verify", f"--name={text}"),
        ("prune", "--delete", f"--name={text}"),
        ("history", f"--name={text}"),
        ("step", "infer", "--name=clean", f"--tile={text}"),
        ("export", "mosaic", tmp_path / "a.tif", "--name=clean", f"--tile={text}"),
    ):
        assert cli(*command, *flags)[0] == 2, command
    assert snapshot_mtimes(directory) == initial_snapshot


def test_missing_bucket_raises_input_error(bucket):
    with pytest.raises(InputError, match=f"{bucket}-typo"):
        Store(f"{bucket}-typo").write("a", b"")


@pytest.mark.parametrize(
    ("url", "stripped_url"),
    [
        ("https://ana:p@ss@a.example/x.tif?se=1&sig=abc", "https://a.example/x.tif"),
        ("https://token@b.example:8/x.tif", "https://b.example:8/x.tif"),
        ("https://c.example/x.tif?X-Amz-Signature=1", "https://c.example/x.tif"),
        ("sftp://ana:pass@d.example/store", "sftp://d.example/store"),
        *((same, same) for same in ("abfs://box@account/a", "https://e.example/x?id=1", "a?key=1")),
    ],
)
def test_strip_and_restore_secrets_round_trip(url, stripped_url):
    assert (strip_secrets(url), restore_secrets(stripped_url)) == (stripped_url, url)


def test_urls_differing_only_by_token_remain_distinct():
    urls = [f"https://f.example/download?token={token}" for token in ("first", "second")]
    stripped_urls = list(map(strip_secrets, urls))
    assert (list(map(restore_secrets, stripped_urls)), "first" in stripped_urls[0]) == (urls, False)


@pytest.mark.parametrize(
    ("stored_name", "requested_name"), list(permutations(["for\u00eat", "fore\u0302t"]))
)
def test_local_paths_match_across_unicode_normalization_forms(
    tmp_path, stored_name, requested_name
):
    Store(str(tmp_path / stored_name)).write("a", b"1")
    assert Store(str(tmp_path / requested_name)).read("a") == b"1"
