"""Exception and warning types, and redaction of secrets from their messages."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "ARGO_TOKEN",
    "PC_SDK_SUBSCRIPTION_KEY",
    "PGPASSWORD",
    "PL_API_KEY",
    "TREECENSUS_LOGIN",
)
# A shorter secret may be a common word, so redacting it would reveal its value.
_MIN_SECRET_LENGTH = 12


class TreecensusError(Exception):
    """Base class of all treecensus errors. `exit_status` is the CLI's exit code."""

    exit_status = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_secrets(str(message)))


class InputError(TreecensusError):
    """Invalid input or configuration; not retryable."""

    exit_status = 2


class StorageError(TreecensusError):
    """A file or service could not be read or written, even after retries."""


class ExclusiveCreateUnsupportedError(StorageError):
    """The file system cannot create a file on condition that it does not exist."""


class NotReadyError(TreecensusError):
    """A result was requested before the steps that produce it had completed."""


class PartialRunWarning(UserWarning):
    """The results exclude tiles that failed or have not run."""


_collected_warnings: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def warn_partial_run(message: str) -> None:
    """Issue a PartialRunWarning, or append `message` inside `collect_partial_run_warnings`."""
    if (messages := _collected_warnings.get()) is None:
        package = f"{Path(__file__).parent}{os.sep}"
        warnings.warn(message, PartialRunWarning, skip_file_prefixes=(package,))
    else:
        messages.append(message)


@contextmanager
def collect_partial_run_warnings() -> Iterator[list[str]]:
    """Collect the messages without warning filters, which libraries change from other threads."""
    messages: list[str] = []
    token = _collected_warnings.set(messages)
    try:
        yield messages
    finally:
        _collected_warnings.reset(token)


def redact_secrets(text: str) -> str:
    """Remove URL credentials, query strings and secret environment values from `text`."""
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "…")
    text = re.sub(r"://[^/\s]+@", "://…@", text)
    return re.sub(r"\?[\w.%-]+=[^\s'\"]*", "?…", text)


def format_error(error: BaseException) -> str:
    """Return a redacted message for `error` that is safe to store and display."""
    if isinstance(error, TreecensusError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return (
            f"The module {error.name} is not installed. Run `pip install .` in a clone of "
            "treecensus to install all dependencies."
        )
    # rasterio's message only refers to the chained cause.
    refers_to_cause = error.__cause__ and "See previous exception" in str(error)
    return redact_secrets(
        f"{type(error).__name__}: {error.__cause__ if refers_to_cause else error}"
    )
