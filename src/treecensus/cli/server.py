"""Commands that serve and index a store."""

import os
from typing import Annotated

from typer import Option

from treecensus.cli import display

_ACCESS_PANEL, _COST_PANEL = "Remote access", "Cost"
Store = Annotated[
    str, Option(help="The directory or bucket of the runs.", envvar="TREECENSUS_STORE")
]


def serve(
    store: Store,
    port: Annotated[
        int, Option(min=0, max=65535, help="The TCP port; 0 selects a free port.")
    ] = 8000,
    database: Annotated[
        bool, Option("--database", help="Search in pgSTAC, configured by the PG* variables.")
    ] = False,
    argo_url: Annotated[
        str | None, Option(help="The base URL for links to Argo: https://HOST/workflows/NAMESPACE.")
    ] = None,
    host: Annotated[
        str,
        Option(
            help="The bind address. A non-loopback address requires "
            "TREECENSUS_LOGIN=USER:PASSWORD, --public or --private-network.",
            rich_help_panel=_ACCESS_PANEL,
        ),
    ] = "127.0.0.1",
    public: Annotated[
        bool, Option("--public", help="Exclude all imagery.", rich_help_panel=_ACCESS_PANEL)
    ] = False,
    private_network: Annotated[
        bool,
        Option(
            "--private-network",
            help="Serve everything to any client, without authentication.",
            rich_help_panel=_ACCESS_PANEL,
        ),
    ] = False,
    core_hour_usd: Annotated[
        float, Option(min=0, help="The price per CPU core-hour.", rich_help_panel=_COST_PANEL)
    ] = 0.05,
    gpu_hour_usd: Annotated[
        float, Option(min=0, help="The price per GPU-hour.", rich_help_panel=_COST_PANEL)
    ] = 1.0,
) -> None:
    """Serve the dashboard at / and the STAC API at /stac."""
    from treecensus.server.config import configure_server_logging

    configure_server_logging()
    from treecensus.pipeline.prices import PriceConfig
    from treecensus.server import app
    from treecensus.server.middleware import AccessConfig

    access = AccessConfig(host, os.environ.get("TREECENSUS_LOGIN"), public, private_network)
    prices = PriceConfig(cpu_hour=core_hour_usd, gpu_hour=gpu_hour_usd)
    application = app.create_app(store, access, prices=prices, database=database, argo_url=argo_url)
    app.run_server(application, host, port)


def index(
    store: Store,
    follow: Annotated[
        bool, Option("--follow", help="Index changes continuously, until stopped.")
    ] = False,
    interval_s: Annotated[float, Option(min=0.1, help="The polling interval, in seconds.")] = 10,
) -> None:
    """Rebuild the pgSTAC database, named by the PG* variables, from a store."""
    from treecensus.server import indexer
    from treecensus.server.config import check_database_variables, open_served_store

    opened_store = open_served_store(store)
    check_database_variables()
    if follow:
        indexer.follow_store(opened_store, interval_s)
    display.stdout.print(f"Indexed {indexer.rebuild_index(opened_store):,} items.")
