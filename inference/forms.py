"""Chooses how a model embeds: in the fastest form that agrees with fp32 on the first images."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from arcray.core.fast_paths import FORM_NAMES, Form, Mismatch, Precision, describe_failure, step_down_notice
from arcray.inference.descriptors import Descriptor, Pixels, leaves
from arcray.models.acceleration import accelerate_inference, compiled_forms, twin
from arcray.models.gpu import gpu_settings
from arcray.models.precision import autocast_dtype

# Errors are distances from the fp32 vector, over its length. 0.2 is a cosine of 0.98.
_HALF_PRECISION_ERROR = 0.2
_NOISE_FACTOR, _TOLERANCE = 3.0, 0.01  # a compiled form may err so much more than the eager one
_COMPARED_ON_CPU, _COMPARED_ON_GPU = 2, 8
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "fp32"}


@dataclass
class Runner:
    """A descriptor in one form, and what its comparison with fp32 found."""

    descriptor: Descriptor
    form: Form = "eager"
    error: float = 0.0
    seconds: float = 0.0
    """Spent on comparing, without compiling."""
    failures: list[str] = field(default_factory=list)
    """The notices of the faster forms that were given up."""

    @property
    def compiled(self) -> bool:
        return self.form != "eager"

    @property
    def precision(self) -> str:
        return " and ".join(sorted({_TYPE_NAMES[leaf.autocast] for leaf in leaves(self.descriptor)}))

    def __call__(self, pixels: Pixels) -> Tensor:
        # cuDNN's trials take longer than a job that is too short to compile.
        with gpu_settings(next(iter(pixels.values())).device, tf32=False, benchmark=self.compiled):
            vectors: Tensor = self.descriptor(pixels)
        return vectors


@torch.inference_mode(False)  # so that the weights that it makes are ordinary tensors
def _in_form(plain: Descriptor, form: Form, device: torch.device, precision: Precision) -> Runner:
    fast = twin(plain)
    cnn_dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    for leaf in leaves(fast):
        leaf.autocast = autocast_dtype(device, leaf.network, training=False, precision=precision)
        possible: Form = "compile" if form == "kernels" and not leaf.autocast else form
        leaf.network = accelerate_inference(leaf.network, possible, cnn_dtype)
    return Runner(fast, form)


def _checked_error(found: Tensor, exact: Tensor, allowed: float) -> float:
    """The root mean square of the rows' errors. Rows that fp32 cannot give either do not count."""
    lengths = exact.norm(dim=1)
    errors = ((found - exact).norm(dim=1) / lengths)[lengths.isfinite() & (lengths > 0)]
    error = float(errors.square().mean().sqrt()) if len(errors) else 0.0
    if not error <= allowed:  # NaN fails too
        raise Mismatch(f"its vectors are {error:.2g} from fp32's, where {allowed:.2g} is allowed")
    return error


def choose_runner(
    plain: Descriptor, first: Pixels, precision: Precision, *, compiled: bool, tell: Callable[[str], None]
) -> Runner:
    """Compare each form with fp32 on a few images of the batch `first`, and return the fastest that agrees.

    A compiled form is built for that batch's size, and runs all of it.
    """
    images = next(iter(first.values()))
    device, count = images.device, len(images)
    eager = _in_form(plain, "eager", device, precision)
    if eager.precision == "fp32" and not compiled:
        return eager
    started = time.monotonic()
    compared = min(count, _COMPARED_ON_GPU if device.type == "cuda" else _COMPARED_ON_CPU)
    rows = torch.linspace(0, count - 1, compared, device=device).round().long()
    sample = {size: batch[rows] for size, batch in first.items()}
    exact, failures = Runner(plain)(sample), []

    def step_down(failed: str, instead: str, error: Exception) -> None:
        failures.append(step_down_notice("Embedding", failed, instead, describe_failure(error)))
        tell(failures[-1])

    try:
        eager.error = _checked_error(eager(sample), exact, _HALF_PRECISION_ERROR)
    except Exception as error:
        step_down(eager.precision, "fp32", error)
        return Runner(plain, failures=failures)
    eager.seconds, eager.failures = time.monotonic() - started, failures
    forms = compiled_forms(device, half_precision=eager.precision != "fp32") if compiled else []
    for form, slower in zip(forms, [*forms[1:], eager.form], strict=False):
        try:
            fast = _in_form(plain, form, device, precision)
            fast.error = _checked_error(fast(first)[rows], exact, _NOISE_FACTOR * eager.error + _TOLERANCE)
        except Exception as error:
            step_down(FORM_NAMES[form], FORM_NAMES[slower], error)
            continue
        fast.seconds, fast.failures = eager.seconds, failures
        return fast
    return eager
