"""Train and run instance-level image retrieval on Ray."""

from pathlib import Path

_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "ray_jobs").is_dir():
    # In a checkout the subpackages sit beside this folder, not inside it.
    __path__.append(str(_checkout))
