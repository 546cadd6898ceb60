"""Measuring how much of its GPU a worker uses."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuUtilization:
    """Fractions of one GPU, while one trial has it to itself."""

    memory: float
    busy: float


def measure_gpu_utilization() -> GpuUtilization:
    """Measure the GPU that this process sees. One that NVML cannot measure, such as a MIG slice, counts as full."""
    import pynvml

    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    try:
        pynvml.nvmlInit()
        if device.isdecimal():
            import torch

            # CUDA and NVML may number the GPUs differently.
            device = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        handle = pynvml.nvmlDeviceGetHandleByUUID(device)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return GpuUtilization(memory.used / memory.total, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
    except pynvml.NVMLError:
        return GpuUtilization(memory=1.0, busy=1.0)
