"""Hashes of files and JSON values. Run IDs and file names depend on them, so they must not change."""

import hashlib
import json
from pathlib import Path
from typing import Any

_FINGERPRINT_LENGTH = 16  # hexadecimal digits


def compute_file_sha256(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(value: Any) -> str:
    """Return a truncated SHA-256 of a JSON value. Key order does not matter, but 1 and 1.0 differ."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_FINGERPRINT_LENGTH]
