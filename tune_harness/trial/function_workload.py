"""The workload of a user's training function (`objective`): its code, as the driver locates and checks it."""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.search.jobs import WorkerInfo
from tune_harness.space import Space
from tune_harness.space.kinds import ObjectiveConfig
from tune_harness.trial.runner import RunnerFactory, WorkloadDescription, describe_external_workload
from tune_harness.usercode import Code, check_digests, compute_fingerprint, get_signature, trace_dependencies


@dataclass(frozen=True)
class FunctionWorkload:
    """Implements `Workload` for a space with `objective`."""

    code: Code
    fingerprint: str
    launch_time_ns: int = field(default_factory=time.time_ns)

    @classmethod
    def open(cls, space: Space, cache: Cache, format_version: int) -> FunctionWorkload:
        """Locate and import the function, and record the modules and files that its import uses."""
        code = Code.locate(cast(ObjectiveConfig, space.base).objective, cache, "objective", format_version)
        dependencies = trace_dependencies([code], cache, lambda codes: _check_signature(codes[0], cache))
        return cls(dependencies.codes[0], compute_fingerprint(code.fingerprint, dependencies.fingerprint))

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"objective": self.fingerprint}

    @property
    def entries(self) -> tuple[str, ...]:
        return self.code.entries

    def run_preflight(self, space: Space, cache: Cache) -> WorkloadDescription:
        return describe_external_workload(space, self.fingerprints)

    def verify_files(self, digests: Mapping[str, str]) -> None:
        check_digests(digests, [self.code])

    def create_runner_factory(self, space: Space, cache: Cache, worker: WorkerInfo) -> RunnerFactory:
        from tune_harness.trial.function_runner import FunctionRunnerFactory  # Only a worker needs torch.

        return FunctionRunnerFactory.create(self.code, cache, space.base.device, worker, self.launch_time_ns)


def _check_signature(code: Code, cache: Cache) -> None:
    function: Callable[..., Any] | Any = code.load_fresh(cache)
    if not callable(function):
        raise InputError(f"objective: '{code.label}' must be a function, but is a {type(function).__name__}.")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"objective: '{code.label}' must be a plain function, without yield or async.")
    signature = get_signature(function)
    try:
        signature.bind(None)
    except TypeError:
        parameters = ", ".join(signature.parameters)
        raise InputError(
            f"objective: '{code.label}' must take one argument, the trial, but its parameters are ({parameters})."
        ) from None
