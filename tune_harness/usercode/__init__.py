"""The user's code: locating it, fingerprinting it, and loading it with unmodified state on any node."""

from tune_harness.usercode.code import Code, compute_fingerprint, is_code_reference
from tune_harness.usercode.dependencies import DependencyRecorder, check_digests, trace_dependencies
from tune_harness.usercode.failures import describe_failure
from tune_harness.usercode.process_local import ProcessLocal
from tune_harness.usercode.read_filter import ReadFilter
from tune_harness.usercode.seeding import fork_seeded_rng
from tune_harness.usercode.signatures import get_signature

__all__ = [
    "Code",
    "DependencyRecorder",
    "ProcessLocal",
    "ReadFilter",
    "check_digests",
    "compute_fingerprint",
    "describe_failure",
    "fork_seeded_rng",
    "get_signature",
    "is_code_reference",
    "trace_dependencies",
]
