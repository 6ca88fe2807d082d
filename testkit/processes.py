"""CLI subprocesses, forked from a server process with all modules preloaded."""

import multiprocessing
import os
import resource
import signal
import tempfile
import uuid
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["testkit.warm"])


def make_inference_nondeterministic(patch=setattr):
    """Make every inference output byte-distinct, as rounding differences between GPUs would."""
    from treecensus.pipeline.context import StepContext

    original_init = StepContext.__post_init__

    def init_with_salt(context):
        original_init(context)
        if "/infer/" in context.output_prefix:
            context.provenance["salt"] = uuid.uuid4().hex

    patch(StepContext, "__post_init__", init_with_salt)


class CliProcess:
    """Starts on construction, with `scratch` as TMPDIR and `max_file_bytes` as file size limit."""

    def __init__(self, *arguments, scratch, endpoint=None, max_file_bytes=None, prepare=None):
        environment = os.environ | {"TMPDIR": str(scratch)}
        environment |= {"AWS_ENDPOINT_URL": endpoint, "FAULTY_PROXY": "1"} if endpoint else {}
        self._output, write_end = _CONTEXT.Pipe(duplex=False)
        child_arguments = list(map(str, arguments)), environment, write_end, max_file_bytes, prepare
        self._process = _CONTEXT.Process(target=_run_child, args=child_arguments, daemon=True)
        Path(scratch).mkdir(exist_ok=True)
        self._process.start()
        write_end.close()

    def kill(self):
        self._process.kill()

    def wait(self):
        """Wait for the process, and return its exit code and combined output."""
        with self._output, open(self._output.fileno(), closefd=False) as output:
            text = output.read()
        self._process.join()
        return self._process.exitcode, text


def _run_child(arguments, environment, output, max_file_bytes, prepare):
    import s3fs
    import stamina

    from treecensus.cli.main import main
    from treecensus.io.raster import reader
    from treecensus.pipeline import checkpoint

    signal.alarm(300)
    os.environ.clear()
    # Disable botocore's retries, so that every fault reaches treecensus's retry logic.
    os.environ.update(environment, AWS_MAX_ATTEMPTS="1")
    tempfile.tempdir = environment["TMPDIR"]
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    # Keep the retries and timeouts, but shorten the delays.
    stamina.set_testing(True, attempts=5, cap=True)
    if "FAULTY_PROXY" in environment:
        s3fs.S3FileSystem.read_timeout = 1.5
    reader._HTTP_OPTIONS.update(GDAL_HTTP_RETRY_DELAY=0.01, GDAL_HTTP_TIMEOUT=1)
    checkpoint.INTERVAL_S = 0
    if prepare:
        prepare()
    main(arguments)
