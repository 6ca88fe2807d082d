"""Tests of the STAC API on a real pgSTAC database."""

import shutil

import psycopg
import pytest

import treecensus
from testkit.programs import start_program, wait_until
from testkit.searches import SearchLimitTests
from testkit.services import PostgresServer, build_cli_command, serve_in_subprocess
from testkit.stac import StacContractTests, get_current_item_keys, schemas, search_item_keys  # noqa: F401
from treecensus.io.store import Store
from treecensus.server.indexer import rebuild_index


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def server(postgres, store):
    rebuild_index(Store(str(store)))
    with serve_in_subprocess(store, "--database") as client:
        yield client


class TestPgstacBackend(StacContractTests, SearchLimitTests):
    pass


def test_indexer_follows_run_through_database_outage(postgres, server, store, tmp_path, cli):
    store_copy = shutil.copytree(store, tmp_path / "store")
    settings = {"imagery": store.parent / "good", "store": store_copy, "name": "new"}

    def is_indexed(*runs):
        if not server.get("/stac/search").is_success:
            return False
        return set(search_item_keys(server)) == get_current_item_keys(store_copy, *runs)

    with start_program(
        *build_cli_command("index", "--store", store_copy, "--follow", "--interval-s=0.3")
    ):
        treecensus.plan("dead-trees", **settings)
        treecensus.step("mosaic", store_copy, "new")
        wait_until(lambda: is_indexed("good", "mixed", "new"), 60)
        assert len(search_item_keys(server, collections=["new:mosaic"])) == 1

        postgres.stop()
        assert treecensus.run("dead-trees", **settings).state == "complete"
        assert server.get("/stac/search").status_code == 503
        assert server.get("/api/runs").is_success
        assert cli("index", "--store", store_copy)[0] == 1
        postgres.start()
        wait_until(lambda: is_indexed("good", "mixed", "new"), 60)

        treecensus.run("dead-trees", min_area_m2=30, **settings)
        wait_until(lambda: is_indexed("good", "mixed", "new"), 60)

        # Delete a collection, then restore it.
        for last_step, expected_count in (("mosaic", 0), (None, 1)):
            treecensus.run("dead-trees", until=last_step, **settings)
            wait_until(lambda: is_indexed("good", "mixed", "new"), 60)
            assert len(search_item_keys(server, collections=["new:infer"])) == expected_count

    (tmp_path / "empty").mkdir()
    assert cli("index", "--store", tmp_path / "empty")[0] == 2
    assert is_indexed("good", "mixed", "new")
    assert cli("index", "--store", store) == (0, "Indexed 14 items.\n")
    assert is_indexed("good", "mixed")


def test_index_reports_newer_pgstac_and_wrong_password(server, store, cli, monkeypatch):
    with psycopg.connect(autocommit=True) as database:
        database.execute("INSERT INTO pgstac.migrations (version) VALUES ('99.0.0')")
        exit_code, cli_output = cli("index", "--store", store)
        database.execute("DELETE FROM pgstac.migrations WHERE version = '99.0.0'")
    assert (exit_code, "Upgrade treecensus" in cli_output) == (2, True)
    monkeypatch.setenv("PGPASSWORD", "wrong-secret")
    exit_code, cli_output = cli("index", "--store", store)
    assert (exit_code, "password" in cli_output, "wrong-secret" in cli_output) == (1, True, False)
