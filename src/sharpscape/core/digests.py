"""The truncated SHA-256 of examples and files. This module does not import torch."""

import hashlib

DIGEST_LENGTH = 16  # hexadecimal digits; a stored format, since digests enter run IDs and resume files


def compute_bytes_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]
