"""Short digests that tell whether a stored result still matches its inputs."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    """A digest of byte buffers and JSON-able values, stable across processes and machines."""
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:24]
