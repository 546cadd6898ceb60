import torch
from torch import nn

from tune_harness.training.weight_decay import find_decayed_names


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("token", "token_mixer", "relative_table", "gate_1"):
            self.register_parameter(name, nn.Parameter(torch.ones(2, 2)))
        self.embedding = nn.Linear(2, 2)

    def no_weight_decay(self):
        return {"token", "embedding", "gate_*", "absent"}

    def no_weight_decay_keywords(self):
        return {"table"}


def test_find_decayed_names_honors_methods_of_submodule():
    model = nn.ModuleDict({"backbone": Backbone(), "norm": nn.LayerNorm((2, 2)), "table": nn.Linear(2, 2)})
    assert find_decayed_names(model) == {"backbone.token_mixer", "table.weight"}
