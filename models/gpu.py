"""Whether PyTorch can use this machine's GPUs, and the GPU state that a job must not leave behind.

Run as a program, it prints what is wrong with the GPUs, if anything.
"""

import gc
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from arcray.core.errors import UserError
from arcray.core.fast_paths import describe_failure

# The oldest compute capability in PyTorch's builds for CUDA 12.6, and in those for CUDA 13.
_OLDEST_FOR_CUDA_12, _OLDEST_FOR_CUDA_13 = (5, 0), (7, 5)


def has_code_for(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Whether a build for `architectures`, such as `sm_80` and `compute_90`, runs on a GPU of this capability."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        # Machine code runs on later GPUs of its own generation, and PTX on all later ones.
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _wheel_advice(capability: tuple[int, int]) -> str:
    if capability < _OLDEST_FOR_CUDA_12:
        return "No current PyTorch supports it"
    if capability < _OLDEST_FOR_CUDA_13:
        return f"Install the CUDA 12.6 wheels of torch ({torch.__version__.partition('+')[0]}+cu126) and torchvision"
    return "Install the wheels of torch and torchvision for CUDA 13 (+cu130) or later"


def gpu_problem(indices: Sequence[int | None] | None = None) -> str | None:
    """Why PyTorch cannot compute on these GPUs (by default, all), with the fix. It starts CUDA in this process."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own, about the same
        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} finds no GPU that it can use. Check its build and the driver"
        indices = range(torch.cuda.device_count()) if indices is None else indices
        kinds = {torch.cuda.get_device_capability(index): index for index in indices}
        for capability, index in kinds.items():
            name, built = torch.cuda.get_device_name(index), torch.cuda.get_arch_list()
            if torch.version.cuda and not has_code_for(capability, built):
                return (
                    f"The {name} is sm_{capability[0]}{capability[1]}, but PyTorch {torch.__version__} is built for "
                    f"{', '.join(built)}. {_wheel_advice(capability)}"
                )
            try:
                torch.ones(8, device="cuda" if index is None else f"cuda:{index}").sum().item()
            except RuntimeError as error:
                return f"A small sum on the {name} failed ({describe_failure(error)}). Check `nvidia-smi`"
    return None


def _refuse(problem: str | None) -> None:
    if problem:
        raise UserError(f"{problem}, or use --device cpu.")


def check_device(device: torch.device) -> None:
    """Raise UserError if this process cannot compute on `device`."""
    if device.type == "cuda":
        _refuse(gpu_problem([device.index]))


@cache
def check_gpus_for_workers() -> None:
    """Raise UserError if PyTorch cannot use every GPU. Another process tries them, so this one takes no GPU memory."""
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
    last_words = done.stderr.strip().rpartition("\n")[2]
    _refuse(f"PyTorch crashed on the GPU ({last_words}). Check the driver" if done.returncode else done.stdout.strip())


@contextmanager
def gpu_settings(device: torch.device, *, tf32: bool, benchmark: bool = False) -> Iterator[None]:
    """Within the block, allow or forbid TF32 in products and convolutions, and cuDNN's timing of its algorithms."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    products_before = torch.backends.cuda.matmul.fp32_precision == "tf32"
    convolutions_before = cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    benchmark_before = cudnn.benchmark
    _apply_settings(tf32, tf32, benchmark)
    try:
        yield
    finally:
        _apply_settings(products_before, convolutions_before, benchmark_before)


def _apply_settings(tf32_products: bool, tf32_convolutions: bool, benchmark: bool) -> None:
    torch.set_float32_matmul_precision("high" if tf32_products else "highest")
    torch.backends.cudnn.allow_tf32 = tf32_convolutions
    torch.backends.cudnn.benchmark = benchmark


def release_gpu_memory() -> None:
    """Give back to the driver what no live tensor uses, so that other processes can have it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    print(gpu_problem() or "")
