"""The fast paths' common terms: their forms, the switch that turns them all off, and how a failed one is reported."""

import os
import re
from typing import Literal, get_args

from arcray.core.errors import check_choice

SWITCH = "ARCRAY_FAST_PATHS"
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Form = Literal["graphs", "kernels", "compile", "eager"]
"""How a network runs, fastest first. Each form builds on the next."""
FORM_NAMES: dict[Form, str] = {
    "graphs": "CUDA graphs",
    "kernels": "fused kernels",
    "compile": "compiled blocks",
    "eager": "eager PyTorch",
}
_LONGEST_CAUSE = 240


class Mismatch(Exception):
    """A fast path gave other numbers than the plain one."""


def forms_from(fastest: Form) -> tuple[Form, ...]:
    """`fastest` and all slower forms, in order."""
    forms: tuple[Form, ...] = get_args(Form)
    return forms[forms.index(fastest) :]


def fast_paths_on() -> bool:
    """False if the user has set ARCRAY_FAST_PATHS=off."""
    value = os.environ.get(SWITCH) or "on"
    check_choice(f"{SWITCH} value", value, ("on", "off"))
    return value == "on"


def switch_for_workers() -> dict[str, str]:
    """The environment variables that pass this process's setting on to Ray's workers."""
    return {} if fast_paths_on() else {SWITCH: "off"}


def resolve_precision(precision: Precision) -> Precision:
    """Check a requested precision, and return the one to use: `fp32` if the fast paths are off."""
    check_choice("precision", precision, get_args(Precision))
    return precision if fast_paths_on() else "fp32"


def describe_failure(error: BaseException) -> str:
    """One line on why a fast path failed."""
    joined = re.sub(r":\s*\n\s*", ": ", str(error).strip())  # torch.compile gives its reason on the next line
    first_line = joined.partition("\n")[0].rstrip(".")
    cause = first_line if isinstance(error, Mismatch) else f"{type(error).__name__}: {first_line}"
    return cause[:_LONGEST_CAUSE]


def step_down_notice(work: str, failed: str, instead: str, cause: str) -> str:
    """The message that tells a user that `work` goes on in a slower way."""
    return f"{work} steps down from {failed} to {instead}: {cause}. `arcray doctor` tests this machine."
