"""Startup of `serve` and `index`: checks of the store and database settings, and logging."""

import logging
import os
from pathlib import Path

from treecensus.errors import InputError
from treecensus.io.store import Store, resolve_filesystem
from treecensus.pipeline.catalog.layout import check_store_format

_DATABASE_VARIABLES = ("PGHOST", "PGPORT", "PGUSER", "PGPASSWORD", "PGDATABASE")


def open_served_store(url: str) -> Store:
    """Open the store at `url`; an empty bucket is valid, but a local directory must exist."""
    if (store := Store(url)).is_local and not Path(resolve_filesystem(store.url)[1]).is_dir():
        raise InputError(f"The store {url} does not exist.")
    check_store_format(store)
    return store


def configure_server_logging() -> None:
    """Configure the libraries' loggers for `serve`. Call it before importing stac_fastapi."""
    # stac_fastapi warns on import about a title that is set later, and logs a traceback per 404.
    logging.getLogger("stac_fastapi").setLevel(logging.CRITICAL)
    logging.getLogger("uvicorn").handlers = logging.getLogger("treecensus").handlers


def check_database_variables() -> None:
    if missing_names := [name for name in _DATABASE_VARIABLES if name not in os.environ]:
        raise InputError(
            f"The database requires the environment variables {', '.join(missing_names)}."
        )
