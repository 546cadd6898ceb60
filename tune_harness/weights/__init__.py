"""Weight files, graph files, and the state of a trained model. No function here runs pickled code."""

from tune_harness.weights.files import WEIGHT_SUFFIXES, read_weights, write_weights
from tune_harness.weights.graph import GRAPH_SUFFIXES, write_graph
from tune_harness.weights.hdf5 import load_hdf5, save_hdf5
from tune_harness.weights.keys import rename_keys, strip_wrapper_prefixes
from tune_harness.weights.model_state import ModelStateCollector, restore_attributes, restore_model
from tune_harness.weights.reference import Call, trace_calls
from tune_harness.weights.state import compute_state_digest, load_state
from tune_harness.weights.task_state import TaskStateTracker

__all__ = [
    "GRAPH_SUFFIXES",
    "WEIGHT_SUFFIXES",
    "Call",
    "ModelStateCollector",
    "TaskStateTracker",
    "compute_state_digest",
    "load_hdf5",
    "load_state",
    "read_weights",
    "rename_keys",
    "restore_attributes",
    "restore_model",
    "save_hdf5",
    "strip_wrapper_prefixes",
    "trace_calls",
    "write_graph",
    "write_weights",
]
