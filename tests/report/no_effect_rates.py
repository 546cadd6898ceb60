"""The false rate and the detection rate of `no_effect` advice, under the product's own sampler and pruner.

`python -m tests.report.no_effect_rates SEED_COUNT TRIAL_COUNT STOP` prints the counts for each effect.
"""

import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import product

from tests.report.searches import EPOCHS, compute_accuracy, compute_converging_curve, run_simulated_search
from tests.report.synthetic_objectives import count_advice

PENALTIES = {
    "slope": lambda quantile: quantile,
    "peak": lambda quantile: (2 * quantile - 1) ** 2,
    "cliff": lambda quantile: float(quantile > 0.7),
}
"""The shapes of an effect, from 0 to 1 over the range of `label_smoothing`."""
EFFECT_SIZE = 0.03
"""In accuracy: ten times the noise of a score."""


def compute_score(config, epoch, *, shape="slope", size=EFFECT_SIZE, is_late=False):
    """Return an accuracy that `label_smoothing` lowers by up to `size`, if `is_late` only after half of the epochs."""
    penalty = size * PENALTIES[shape]((config.label_smoothing - 0.05) / 0.3)
    if is_late and epoch <= EPOCHS // 2:
        penalty = 0.0
    # The score of a late effect must still rise, or the best epoch would be one before the effect.
    late_gain = EFFECT_SIZE if epoch > EPOCHS // 2 else 0.0
    return compute_accuracy(config, smoothing_weight=0) * compute_converging_curve(epoch) + late_gain - penalty


def count_no_effect_advice(directory, seed_count, search, **effect):
    """Return, by key, the number of seeds on which `no_effect` was advised."""
    counts = count_advice(
        directory, seed_count, run_simulated_search, objective=partial(compute_score, **effect), **search
    )
    return Counter({key: count for (kind, key), count in counts.items() if kind == "no_effect"})


def main():
    seed_count = int(sys.argv[1])
    search = {"trials": int(sys.argv[2]), "stop": sys.argv[3]}
    effects = [{"shape": shape, "is_late": is_late} for shape, is_late in product(PENALTIES, (False, True))]
    for effect in [{"size": 0.0}, *effects]:
        with tempfile.TemporaryDirectory() as directory:
            counts = count_no_effect_advice(directory, seed_count, search, **effect)
        print(search, effect, dict(counts), f"of {seed_count}", flush=True)


if __name__ == "__main__":
    main()
