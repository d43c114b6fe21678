"""The operating systems that arcray runs on."""

import sys

from arcray.core.errors import UserError


def check_system() -> None:
    """Refuse another system in a sentence, before an import fails on it."""
    if sys.platform not in ("linux", "darwin"):
        raise UserError(f"arcray runs on Linux and macOS, not on {sys.platform}; on Windows, use it in WSL 2.")
