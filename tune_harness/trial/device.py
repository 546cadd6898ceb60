"""Selecting a worker's device and configuring its threads and allocator."""

import ctypes
import platform
from collections.abc import Sequence

import torch

from tune_harness.errors import HarnessError, format_option

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def select_device(setting: str, gpus: Sequence[str]) -> torch.device:
    """Return the trial's device.

    Args:
        setting: The value of the space's `device` key.
        gpus: The ids of the GPUs that were assigned to the trial.

    Raises:
        HarnessError: An assigned GPU is unusable. The trial never falls back to the CPU.
    """
    if setting == "cpu" or not gpus:
        return torch.device("cpu")
    try:
        torch.zeros(1, device="cuda")  # a GPU that is full or busy fails only when it is first used
    except (AssertionError, RuntimeError) as error:
        raise HarnessError(
            f"The trial was given GPU {', '.join(gpus)}, but PyTorch {torch.__version__} can't use CUDA: {error} "
            f"To train on the CPU, pass {format_option('gpus_per_trial', 0)}."
        ) from error
    return torch.device("cuda", 0)


def set_thread_count(thread_count: int) -> None:
    """Limit PyTorch to `thread_count` threads, and make the allocator keep freed memory."""
    torch.set_num_threads(thread_count)
    # By default glibc returns each large activation to the system, and faults it in again at the next step.
    if platform.libc_ver()[0] == "glibc":
        # Before 2.35 it refuses a threshold for mapping above 32 MB, and keeps the one set before.
        for option, size in ((_M_MMAP_THRESHOLD, 2**25), (_M_MMAP_THRESHOLD, 2**30), (_M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, size)


def is_usable(device: torch.device) -> bool:
    """Return whether `device` still works. After some errors, every call in a CUDA context fails."""
    if device.type == "cuda":
        try:
            torch.cuda.empty_cache()
            torch.randn(1, device=device).item()
        except RuntimeError:
            return False
    return True
