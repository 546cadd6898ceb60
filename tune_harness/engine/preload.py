"""Imports all that a worker of the built-in loop needs. None of it may touch CUDA: no GPU is assigned yet."""

import gc
from importlib import import_module

# The imports create a million long-lived objects, which the garbage collector need not traverse, now or later.
gc.disable()
try:
    import_module("tune_harness.engine.trainable")
    import_module("tune_harness.trial.loop_runner")
finally:
    gc.freeze()
    gc.enable()
