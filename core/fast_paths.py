"""The switch that turns every fast path off, and the precisions that a user can ask for."""

import os
from typing import Literal, get_args

from arcray.core.errors import check_choice

SWITCH = "ARCRAY_FAST_PATHS"
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def fast_paths_on() -> bool:
    """False if the user has set ARCRAY_FAST_PATHS=off."""
    value = os.environ.get(SWITCH) or "on"
    check_choice(f"{SWITCH} value", value, ("on", "off"))
    return value == "on"


def resolve_precision(precision: Precision) -> Precision:
    """Check a requested precision. With the fast paths off, `auto` becomes `fp32`."""
    check_choice("precision", precision, get_args(Precision))
    return "fp32" if precision == "auto" and not fast_paths_on() else precision
