import pytest

import treecensus
from testkit.programs import run_program, wait_until
from testkit.results import assert_same_crowns


def test_dask_kubernetes_run_matches_local_run(cluster, run_parameters, four_tile_run):
    if run_program("kubectl", "get", "crd", "daskclusters.kubernetes.dask.org")[0]:
        pytest.skip("the cluster has no Dask operator")
    flags = [f"--{name}={value}" for name, value in run_parameters.items()]
    runner_flags = ("--runner=dask", "--cluster=kubernetes", f"--namespace={cluster.namespace}")
    exit_code, cli_output = run_program(
        "treecensus", "run", "dead-trees", *flags, *runner_flags, env=cluster.env
    )
    assert exit_code == 0, cli_output
    assert_same_crowns(
        four_tile_run, treecensus.status(run_parameters["store"], run_parameters["name"])
    )
    wait_until(
        lambda: not cluster.get_resource("pods", "--selector=dask.org/cluster-name")["items"], 120
    )
