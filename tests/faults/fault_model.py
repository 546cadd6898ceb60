"""A tiny model whose faults a test controls through flag files in the directory `$FAULT_FLAG_DIRECTORY`.

It only tests whether a flag exists: a file that a model reads is frozen at launch.
"""

import os
import signal
import threading
import time
import traceback
import zlib
from pathlib import Path

import torch
from torch import nn


def is_training_step():
    """Return whether the trainer is the caller. The probes also call the model in training mode."""
    return any(frame.f_code.co_name == "train_until" for frame, _ in traceback.walk_stack(None))


class FaultInjectionModel(nn.Module):
    def __init__(self, num_classes, fault_type="none", delay_seconds=0.3):
        super().__init__()
        self.fault_type = fault_type
        self.delay_seconds = delay_seconds
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(0.2), nn.Linear(16, num_classes))

    def forward(self, images):
        if self.training and is_training_step():
            directory = Path(os.environ["FAULT_FLAG_DIRECTORY"])
            environment = [os.environ.get(name, "") for name in ("TUNE_HARNESS_CACHE", "CUDA_VISIBLE_DEVICES")]
            with (directory / f"worker-{os.getpid()}").open("a") as steps:
                steps.write("|".join(environment) + "\n")
            with (directory / f"batches-{self.fault_type}").open("a") as batches:
                batches.write(f"{zlib.crc32(images.numpy().tobytes())}\n")
            if (directory / "slow").exists() and not (directory / f"fast-{os.getpid()}").exists():
                time.sleep(self.delay_seconds)
            if (directory / "fault").exists():
                self.inject_fault()
        return self.layers(images)

    def inject_fault(self):
        match self.fault_type:
            case "memory":
                torch.rand(99)
                torch.empty(2**60, dtype=torch.uint8)
            case "error":
                raise ValueError("injected error")
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "delay":
                time.sleep(self.delay_seconds)
            case "hang":
                threading.Event().wait()
