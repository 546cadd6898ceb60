"""Utilities for any PyTorch training loop. The harness's own loop, in `loop`, is built from them."""

from tune_harness.training.checkpoint import load_checkpoint, rotate_checkpoints, save_checkpoint
from tune_harness.training.clipping import clip_global_norm
from tune_harness.training.init import init_kaiming, init_normal, init_xavier
from tune_harness.training.losses import smoothed_cross_entropy, topk_accuracy
from tune_harness.training.meters import AverageMeter
from tune_harness.training.norms import Norms, count_parameters, gradient_norms, weight_norms
from tune_harness.training.schedules import Schedule, constant_schedule, cosine_schedule, multistep_schedule
from tune_harness.weights import load_hdf5, save_hdf5

__all__ = [
    "AverageMeter",
    "Norms",
    "Schedule",
    "clip_global_norm",
    "constant_schedule",
    "cosine_schedule",
    "count_parameters",
    "gradient_norms",
    "init_kaiming",
    "init_normal",
    "init_xavier",
    "load_checkpoint",
    "load_hdf5",
    "multistep_schedule",
    "rotate_checkpoints",
    "save_checkpoint",
    "save_hdf5",
    "smoothed_cross_entropy",
    "topk_accuracy",
    "weight_norms",
]
