"""Computing in IEEE float32, whatever precision flags the user's code has set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# Each setting is listed before those that inherit from it.
_SETTINGS = (
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
)
# Newer versions of PyTorch have a default value that only raw access can read and write.
_RAW_ACCESS: dict[str, Any] = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}

_LEGACY_FLAGS: tuple[tuple[Callable[[], Any], Callable[[Any], None], Any], ...] = (
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False),
)
"""The getter, the setter and the float32 value of each flag that predates `fp32_precision`."""


@contextmanager
def force_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device` and the TF32 and bfloat16 modes of all backends, and restore them afterwards.

    `torch.backends.cudnn.flags` covers only cuDNN, and raises once `fp32_precision` has been set.
    """
    legacy_flags = []
    for get_flag, set_flag, float32_value in _LEGACY_FLAGS:
        with suppress(RuntimeError):  # PyTorch refuses to read a legacy flag that contradicts the settings.
            legacy_flags.append((set_flag, get_flag(), float32_value))
    with ExitStack() as stack:
        for setting in _SETTINGS:
            # The parent was just cleared, so this reads the setting's own value and not an inherited one.
            value = torch._C._get_fp32_precision_getter(*setting, **_RAW_ACCESS)
            stack.callback(torch._C._set_fp32_precision_setter, *setting, value, **_RAW_ACCESS)
            torch._C._set_fp32_precision_setter(*setting, "none")
        # The legacy flags follow, so that they stay readable. Their setters also write the settings.
        for set_flag, value, float32_value in legacy_flags:
            stack.callback(set_flag, value)
            set_flag(float32_value)
        for setting in _SETTINGS:
            torch._C._set_fp32_precision_setter(*setting, "ieee")
        with torch.autocast(device.type, enabled=False):
            yield
