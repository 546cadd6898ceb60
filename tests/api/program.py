"""A user's program, with its Dataset and its model in `__main__`, as in a notebook. It writes its results as JSON."""

import json
import sys
from pathlib import Path

import ray
import torch
from sklearn.datasets import load_digits

import tune_harness as th
from tune_harness.engine.cluster import open_cluster

CELL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3), nn.{activation}())
        self.head = nn.Linear(8 * 36, num_classes)

    def forward(self, x):
        return self.head(self.body(x).view(len(x), -1))
"""
SPACE = {"data": "digits", "epochs": 2, "batch_size": 32, "lr": 0.05}


class Digits(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.labels = load_digits(return_X_y=True)

    def __len__(self):
        return 600

    def __getitem__(self, row):
        return torch.tensor(self.images[row] / 16).float().view(1, 8, 8), self.labels[row]


def run_cell(activation):
    exec(CELL.format(activation=activation), globals())
    return globals()["Net"]


def main():
    first = th.run(SPACE, data=Digits(), model=(trained := run_cell("ReLU")))
    repeated = th.run(SPACE, data=Digits(), model=run_cell("ReLU"))
    edited = th.run(SPACE, data=Digits(), model=run_cell("Tanh"))
    try:
        th.resume(first.path, data=Digits(), model=run_cell("Tanh"), trials=3)
    except th.InputError as error:
        error_message = str(error)
    changes = {"lr": {"grid": [0.05, 0.0001]}, "checkpoints.keep_every": 1}
    from_file = th.run(SPACE, model="model.py:Net", set=changes, out="runs/file")
    first.export("first.safetensors")
    loaded = th.load("first.safetensors", model=trained)
    th.load("first.safetensors", model=run_cell("Tanh"))
    return {
        "first": first.path,
        "repeated": repeated.path,
        "edited": edited.path,
        "from_file": from_file.path,
        "error_message": error_message,
        "is_own_class": type(loaded) is trained,
        "accuracy_on_all": th.evaluate(first.path, data=Digits(), model=trained)["accuracy"],
        "ray_still_works": ray.get(ray.put(True)),
    }


if __name__ == "__main__":
    marker = 'open(__file__ + ".imported", "w").close()'
    Path("model.py").write_text(f"{marker}\n{CELL.format(activation='ReLU')}")
    # As ray.init(), but on loopback. A user's Ray lets Tune change the workers' directory.
    with open_cluster("local") as cluster:
        cluster.started.result()
        results = main()
    Path(sys.argv[1]).write_text(json.dumps(results))
