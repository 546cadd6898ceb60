from pathlib import Path

import pytest
import torch

from tune_harness.cache import Cache
from tune_harness.space import Space
from tune_harness.training.cuda_graph import CudaGraphResources
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.trainer_factory import TrainerFactory

MODELS_FILE = Path(__file__).with_name("edge_case_models.py")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def graph_resources():
    """A worker has one factory for all its trials. The tests have several, so they share these."""
    return CudaGraphResources()


def load_space(model_name="Plain", args=None, **values):
    """Return a space on `digits` for the model `model_name` of edge_case_models.py."""
    model = {"name": f"{MODELS_FILE}:{model_name}", "args": args or {}}
    return Space.load({"data": "digits", "model": model, "epochs": 3, "batch_size": 64, **values})


@pytest.fixture
def create_trainer(device, graph_resources):
    """With `has_bfloat16=True`, `precision: auto` probes bfloat16 even where the device only emulates it."""
    torch.set_num_threads(1)

    def create(model_name="Plain", averaged_epochs=(), has_bfloat16=False, **values):
        config = load_space(model_name, **values).base
        factory = TrainerFactory(TrialComponents.open(config, Cache.open()), Cache.open(), device)
        factory.graph_resources = graph_resources
        precision = "bf16" if has_bfloat16 else factory.choose_precision(config)
        return factory.create_trainer(config, precision, averaged_epochs)

    return create
