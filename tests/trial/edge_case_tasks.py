"""Tasks that ignore some of their settings."""

from torch import nn

from tune_harness import Task


class Unsmoothed(Task):
    metrics = {"loss": "min"}

    def __init__(self, context, scale: float = 1.0, swallowed: float = 1.0, evaluation_offset: float = 0.0):
        super().__init__(context)
        self.scale = scale
        self.evaluation_offset = evaluation_offset

    def model_hints(self):
        return {"num_classes": 10}

    def steps_per_epoch(self):
        return 1

    def batches(self, seeds):
        return [next(self.context.split("train").parts["digits"].batches(self.context.config.batch_size))]

    def loss(self, model, batch):
        return self.scale * nn.functional.cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model, split):
        return {"loss": self.evaluation_offset}


class SmoothedLate(Unsmoothed):
    step_count = 0

    def loss(self, model, batch):
        self.step_count += 1
        smoothing = self.context.config.label_smoothing if self.step_count > 100 else 0.0
        return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)
