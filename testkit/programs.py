"""Helpers to run external programs and poll for conditions."""

import re
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHART = ROOT / "helm/treecensus"


def run_program(*command, **options):
    """Run `command`, and return its exit code and combined output."""
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    return result.returncode, result.stdout.decode()


def check_output(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def start_program(*command, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(predicate, timeout_s=600):
    """Poll `predicate` and return its first truthy value, failing after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"gave up after {timeout_s} s"
        time.sleep(0.3)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_seaweedfs(directory):
    """Start a SeaweedFS S3 server and yield its client environment variables."""
    # Stay below the ephemeral port range, leaving room for the server's seven other ports.
    port = 11_000 + find_free_port() % 2_000 * 4
    with start_program(ROOT / "infra/local/s3", directory, port):
        wait_until(lambda: is_listening(port), 120)
        yield dict(re.findall(r"export (\w+)=(.*)", (directory / "env").read_text()))
