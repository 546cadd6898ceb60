"""What is trained and how it is scored, behind one small protocol."""

from tune_harness.data.array_data import ArrayData, ArraySplit
from tune_harness.seeds import EpochSeeds
from tune_harness.tasks.base import Card, Context, Task
from tune_harness.tasks.request import Data, DataRequest
from tune_harness.training.protocols import Batch

__all__ = ["ArrayData", "ArraySplit", "Batch", "Card", "Context", "Data", "DataRequest", "EpochSeeds", "Task"]
