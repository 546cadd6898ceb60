"""The modules of the harness's public classes and functions in format 1.

The fingerprint of a Python object holds the module name of each library definition that it uses. With this table it
stays the same when a definition moves to another module.
"""

_NAMES_BY_MODULE = {
    "data.joined": ("JoinedLoader",),
    "errors": ("HarnessError", "InputError"),
    "models.builtin": ("conv4", "convnet", "mlp", "resnet", "vae"),
    "models.shapes": ("conv_output_shape", "same_padding"),
    "tasks.arrays": ("ArrayData", "ArraySplit"),
    "tasks.base": ("Context", "Task"),
    "tasks.request": ("Data", "DataRequest"),
    "training.checkpoint": ("load_checkpoint", "rotate_checkpoints", "save_checkpoint"),
    "training.clipping": ("clip_global_norm",),
    "training.init": ("init_kaiming", "init_normal", "init_xavier"),
    "training.losses": ("smoothed_cross_entropy", "topk_accuracy"),
    "training.meters": ("AverageMeter",),
    "training.norms": ("Norms", "count_parameters", "gradient_norms", "weight_norms"),
    "training.schedules": ("constant_schedule", "cosine_schedule", "multistep_schedule"),
    "training.seeds": ("EpochSeeds",),
    "weights.files": ("read_weights", "write_weights"),
    "weights.hdf5": ("load_hdf5", "save_hdf5"),
    "weights.state": ("rename_keys",),
}
_MODULE_BY_NAME = {name: f"tune_harness.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names}


def get_released_module(module: str, qualified_name: str) -> str:
    """Return the module that defined `qualified_name` in format 1, or `module` if it is not a public harness name."""
    if not str(module).startswith("tune_harness."):
        return module
    return _MODULE_BY_NAME.get(qualified_name.partition(".")[0], module)
