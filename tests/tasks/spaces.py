"""A tiny space for each task."""

from tests.support import ROOT

EXAMPLE_DIRECTORY = ROOT / "examples/own_task"

FEW_SHOT = {
    "task": {"name": "few_shot", "queries": 2, "episodes": 48, "eval_episodes": 24, "rotations": True},
    "data": {"source": "digits", "augment": {"crop": 1}},
    "model": {"name": "conv4", "args": {"width": 8, "pool_first": True}},
    "batch_size": 4,
    "optimizer": "adam",
    "lr": 0.005,
}
GENERATE = {
    "task": {"name": "generate", "kl_weight": 0.5, "samples": 9},
    "data": "digits",
    "model": {"name": "vae", "args": {"width": 4, "hidden": 32, "latents": 4}},
    "batch_size": 64,
    "optimizer": "adam",
    "lr": 0.005,
}
REGRESSION = {
    "task": {"name": f"{EXAMPLE_DIRECTORY}/regression.py:Regression", "huber_delta": 0.5},
    "data": "friedman",
    "model": f"{EXAMPLE_DIRECTORY}/regression.py:make_model",
    "batch_size": 64,
    "optimizer": "adam",
    "lr": 0.005,
}
CLASSIFY = {"data": "digits", "model": {"name": "convnet", "args": {"width": 4, "depth": 2}}, "batch_size": 64}


def set_task_settings(space, **settings):
    return space | {"task": space["task"] | settings}


def get_task_spaces(second_source):
    joined = {"data": {"source": ["digits", second_source], "augment": {"crop": 1}}}
    return {
        "few_shot": FEW_SHOT,
        "first_order": set_task_settings(FEW_SHOT, first_order=True, inner_lr=[0.1, 0.4], rotations=False),
        "generate": GENERATE,
        "joined": CLASSIFY | joined,
        "joined_generate": GENERATE | joined,
        "own_task": REGRESSION,
    }
