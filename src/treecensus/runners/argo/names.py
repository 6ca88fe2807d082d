"""Kubernetes names and labels shared by the templates, the client and the Helm chart."""

RUN_LABEL, PLAN_LABEL, PARENT_LABEL = "treecensus/run", "treecensus/plan", "treecensus/parent"
STEP_LABEL, POOL_LABEL = "treecensus/step", "treecensus/pool"
WORKER_ACCOUNT, LAUNCHER_ACCOUNT = "treecensus-worker", "treecensus-launcher"
SEMAPHORE_CONFIG_MAP = "treecensus-semaphores"


def format_name(*parts: str) -> str:
    return "-".join(("treecensus", *parts))
