"""Objectives for which the correct advice is known, and the rates at which it is given.

`python -m tests.report.synthetic_objectives 200` prints the counts over 200 seeds.
"""

import math
import sys
import tempfile
from collections import Counter
from functools import partial

from tests.report.searches import EPOCHS, SPACE, compute_accuracy, write_search
from tune_harness.report.advice import get_advice

WEIGHT_DECAY = {"optimizer": {"weight_decay": {"loguniform": [1e-5, 1e-2]}}}


def make_diverging_objective(max_lr, **optimum):
    return lambda config: None if config.rates[0] > max_lr else compute_accuracy(config, **optimum)


def compute_interaction_accuracy(config):
    """Return an accuracy on which neither setting has a main effect."""
    return 0.7 + 0.2 * (math.log10(config.rates[0]) + 2) / 2 * (config.label_smoothing - 0.2) / 0.15


SOUND_SEARCHES = {
    "sound": {},
    "sound, no pruning": {"prune": False},
    "sound, adaptive sampler": {"adaptive": True},
    "sound, 48 trials": {"trials": 48, "adaptive": True},
    "sound, on the loss": {"metric": "val_loss"},
    "sound, peak off center": {"objective": partial(compute_accuracy, lr=0.1, smoothing=0.14)},
    "sound, noisy": {"noise": 0.015, "samples": 400, "objective": partial(compute_accuracy, smoothing_weight=12)},
}
"""Each setting matters, the optimum is inside the ranges, and the curves converge. Ties at the top are real."""

FAULTY_SEARCHES = {
    "rates too low": (("boundary", "lr"), {"objective": partial(compute_accuracy, lr=10)}),
    "rates too high": (("boundary", "lr"), {"objective": partial(compute_accuracy, lr=1e-5), "adaptive": True}),
    "many diverge": (("divergence", "lr"), {"objective": make_diverging_objective(0.02, lr=0.001)}),
    "still improving": (("train_longer", "epochs"), {"curve": lambda epoch: 0.6 + 0.4 * epoch / EPOCHS}),
    "peaks early": (("train_shorter", "epochs"), {"curve": lambda epoch: 1 - 0.015 * abs(epoch - 4)}),
    "no effect": (("no_effect", "optimizer.weight_decay"), {"space": SPACE | WEIGHT_DECAY, "trials": 48}),
    "no effect, 24 trials": (
        ("no_effect", "label_smoothing"),
        {"objective": partial(compute_accuracy, smoothing_weight=0)},
    ),
    "constant score": (("noise", None), {"objective": lambda config: 0.9}),
}
"""The kind and key of the expected advice, and the arguments of `write_search`."""


def count_advice(directory, seed_count, create_search=write_search, **arguments):
    """Return, for each kind and key of advice, the number of seeds on which it was given."""
    snapshots = (create_search(f"{directory}/{seed}", seed=seed, **arguments) for seed in range(seed_count))
    return Counter((advice.kind, advice.key) for snapshot in snapshots for advice in get_advice(snapshot))


def main():
    searches = SOUND_SEARCHES | {name: arguments for name, (_, arguments) in FAULTY_SEARCHES.items()}
    for name, arguments in searches.items():
        with tempfile.TemporaryDirectory() as directory:
            print(f"{name:26}", dict(count_advice(directory, int(sys.argv[1]), **arguments)), flush=True)


if __name__ == "__main__":
    main()
