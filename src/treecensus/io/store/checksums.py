"""File checksums and cache keys."""

import hashlib
import json
from contextlib import nullcontext
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast


def compute_multihash(content: bytes | Path | IO[bytes]) -> str:
    """Return the SHA-256 multihash of `content`, as used in STAC's `file:checksum`."""
    if isinstance(content, bytes):
        return "1220" + hashlib.sha256(content).hexdigest()
    with content.open("rb") if isinstance(content, Path) else nullcontext(content) as file:
        return "1220" + hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()


def compute_cache_key(*values: Any) -> str:
    """Return a 16-digit hexadecimal hash of the JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
