"""Measuring a model's parameter count and inference latency."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import nn

from tune_harness.experiment.metrics import LATENCY_MS, PARAMETER_COUNT
from tune_harness.models.probing import disable_compiler, preserve_state, set_mode
from tune_harness.seeds import get_random_state, restore_random_state
from tune_harness.training.float32 import force_float32
from tune_harness.weights.reference import Call, bind_call, reduce_batch

_WARM_UP_RUN_COUNT = 2
_MIN_RUN_COUNT = 5
_TIMED_SECONDS = 0.002
"""A fast model runs more than `_MIN_RUN_COUNT` times, until this time has passed."""


def measure_model(model: nn.Module, calls: Sequence[Call], device: torch.device) -> dict[str, float]:
    """Count the parameters of a model, and time its inference on one sample in evaluation mode and in float32.

    The model's state and the global generators are left as they were.

    Args:
        model: A model on `device`.
        calls: The result of `trace_calls` for it.
        device: The device to run on.

    Returns:
        `parameter_count`, and `latency_ms` unless the model accepts no synthetic input.
    """
    measurements: dict[str, float] = {PARAMETER_COUNT: sum(parameter.numel() for parameter in model.parameters())}
    calls = _select_inference_calls(calls)
    if not calls:
        return measurements
    random_state = get_random_state(device)
    with set_mode(model, training=False), preserve_state(model), torch.no_grad(), force_float32(device):
        # A model that rejects a batch of one is timed on the batch that it was traced with.
        for candidates in ([reduce_batch(call, 1) for call in calls], calls):
            with suppress(Exception), disable_compiler():
                seconds = _measure_median_seconds([bind_call(model, call) for call in candidates], device)
                measurements[LATENCY_MS] = round(seconds * 1000, 4)
                break
    restore_random_state(random_state, device)
    return measurements


def _select_inference_calls(calls: Sequence[Call]) -> list[Call]:
    """Return a generative model's `sample(1)`, or else the model's forward pass, or else all of `calls`."""
    root_calls = {call["method"]: call for call in calls if not call["module"]}
    if "sample" in root_calls and "loss" in root_calls:
        return [root_calls["sample"] | {"args": [1]}]
    if forward_call := root_calls.get(None) or root_calls.get("forward"):
        return [forward_call]
    return list(calls)


def _measure_median_seconds(functions: Sequence[Callable[[], object]], device: torch.device) -> float:
    def measure_run() -> float:
        start_time = time.perf_counter()
        for function in functions:
            function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start_time

    for _ in range(_WARM_UP_RUN_COUNT):
        measure_run()
    durations: list[float] = []
    while len(durations) < _MIN_RUN_COUNT or sum(durations) < _TIMED_SECONDS:
        durations.append(measure_run())
    return statistics.median(durations)
