"""A complete training step as one CUDA graph. A small model on a GPU is otherwise bound by kernel launches."""

import atexit
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tune_harness.seeds import get_host_random_state
from tune_harness.training.protocols import Batch
from tune_harness.training.python_state import get_python_state
from tune_harness.training.step import TrainStep

_WARMUP_STEP_COUNT = 2

Shapes = tuple[torch.Size, ...]


class CudaGraphResources:
    """The CUDA objects that successive trials share, and that must outlive each of them."""

    def __init__(self) -> None:
        self._failed_graphs: list[torch.cuda.CUDAGraph] = []

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        """One stream for all captures, because cuBLAS keeps a workspace for each stream that it has used."""
        return torch.cuda.Stream()

    def recover_from_failed_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """Reset PyTorch's allocator and random generator, which a rejected capture leaves in their capturing state."""
        # The allocator of pinned memory keeps a pointer to the graph until the process exits.
        if not self._failed_graphs:
            atexit.register(self._failed_graphs.clear)
        self._failed_graphs.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.capture_stream, capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")


@dataclass
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor


class GraphedStep:
    """Replays a step where a replay computes the same, and runs it eagerly otherwise.

    A replay runs no Python, so the step before a capture is probed. One that synchronizes with the device, draws random
    numbers on the host or changes a Python variable could behave differently next time, and is never captured.
    """

    def __init__(self, step: TrainStep, rate_count: int, resources: CudaGraphResources) -> None:
        self.rejection_reason: str | None = None
        """Why the step runs eagerly from now on."""
        self._step = step
        self._resources = resources
        self._learning_rates = torch.zeros(rate_count, device=step.device)
        self._learning_rate_views = self._learning_rates.unbind()
        self.reset()

    @property
    def captured(self) -> bool:
        return bool(self._captures)

    def reset(self) -> None:
        """Discard the captures, which refer to the weights by their addresses."""
        self._captures: dict[Shapes, _Capture] = {}
        self._eager_step_counts: dict[Shapes, int] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch, learning_rates: Tensor) -> Tensor:
        """Train on `batch`, and return its loss on the device."""
        self._learning_rates.copy_(learning_rates)
        if self.rejection_reason:
            return self._run_eagerly(batch)
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._captures:
            step_count = self._eager_step_counts[shapes] = self._eager_step_counts.get(shapes, 0) + 1
            if step_count < _WARMUP_STEP_COUNT:  # Libraries and models may synchronize while they initialize.
                return self._run_eagerly(batch)
            if step_count == _WARMUP_STEP_COUNT:
                return self._probe(batch)
            if not self._capture(shapes, batch):
                return self._run_eagerly(batch)
        capture = self._captures[shapes]
        for target, tensor in zip(capture.inputs, batch, strict=True):
            target.copy_(tensor)
        capture.graph.replay()
        return capture.loss

    def _run_eagerly(self, batch: Batch) -> Tensor:
        return self._step(batch, self._learning_rate_views)

    def _probe(self, batch: Batch) -> Tensor:
        """Run the step eagerly, and set `rejection_reason` if it did anything that a replay would omit."""
        random_state = get_host_random_state()
        python_state = get_python_state(self._step.model)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            caught.clear()
            try:
                loss = self._run_eagerly(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        if any("synchroniz" in str(warning.message) for warning in caught):
            self.rejection_reason = "the step synchronizes with the GPU"
        elif random_state != get_host_random_state():
            self.rejection_reason = "the step draws random numbers on the host"
        elif python_state != get_python_state(self._step.model):
            self.rejection_reason = "the step changes a Python variable"
        return loss

    def _capture(self, shapes: Shapes, batch: Batch) -> bool:
        """Capture the step without running it on the device, and return whether that succeeded."""
        graph = torch.cuda.CUDAGraph()
        inputs = [tensor.clone() for tensor in batch]
        self._step.optimizer.zero_grad()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which always empties the allocator's cache. That costs more than a short epoch.
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0] / 4:
            torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(self._resources.capture_stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    loss = self._run_eagerly(inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            self.rejection_reason = f"the capture failed: {str(error).partition('\n')[0]}"
            self._resources.recover_from_failed_capture(graph, self._pool)
            return False
        self._captures[shapes] = _Capture(graph, inputs, loss)
        return True
