"""Time every data source, export format and command, from the command line and from Python, at two sizes.

A command's time is that of its process. A Python call's is in a process that has imported torch. Caches start empty.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

import tune_harness as th

SOURCES = ("images", "images.zip", "labels.csv", "arrays.npz", "arrays.h5")
FORMATS = ("pt", "safetensors", "h5", "pt2", "onnx")


def write_sources(directory: Path, count: int) -> None:
    generator = np.random.default_rng(count)
    images = generator.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(count) % 10
    paths = [f"images/{label}/{row}.png" for row, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / path, compress_level=1)
    shutil.make_archive(str(directory / "images"), "zip", directory / "images")
    (directory / "labels.csv").write_text("path,label\n" + "".join(f"{path},{path.split('/')[1]}\n" for path in paths))
    np.savez(directory / "arrays.npz", images=images, labels=labels)
    with h5py.File(directory / "arrays.h5", "w") as file:
        file.update(images=images, labels=labels)


def make_command(*arguments: Any) -> Callable[[], Any]:
    return partial(
        subprocess.run, [sys.executable, "-m", "tune_harness", *map(str, arguments)], check=True, capture_output=True
    )


def measure_calls(title: str, **calls: Callable[[], Any]) -> None:
    cells = []
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        cells.append(f"{name} {time.perf_counter() - started:6.2f} s")
    print(f"{title:44}{'   '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs=2, default=[2000, 20000])
    counts = parser.parse_args().images
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        caches = (root / f"cache{index}" for index in range(999))
        for count in counts:
            write_sources(root / str(count), count)
        data = root / str(counts[0]) / "arrays.npz"
        for model in ("mlp", "resnet18"):
            out = root / model
            size = {"trials": 4, "epochs": 2}
            flags = [word for name, value in size.items() for word in (f"--{name}", value)]
            search = ["--space", "lr_sweep", "--data", data, "--model", model, "--address", "local", *flags]
            python_call = partial(
                th.run, "lr_sweep", data=data, model=model, address="local", out=root / f"{model}2", **size
            )
            measure_calls(f"{model}: search", command=make_command(*search, "--out", out), python=python_call)
            measure_calls(f"{model}: --dry-run", command=make_command(*search, "--dry-run"))
            measure_calls(
                f"{model}: status", command=make_command("status", out), python=partial(th.Experiment.open, out)
            )
            measure_calls(f"{model}: report", command=make_command("report", out))
            measure_calls(f"{model}: refine", command=make_command("refine", out, "--to", root / f"{model}.yaml"))
            for suffix in FORMATS:
                python_call = partial(th.Experiment.open(out).export, root / f"{model}2.{suffix}")
                command_call = make_command("export", out, "--to", root / f"{model}.{suffix}")
                measure_calls(f"{model}: export .{suffix}", command=command_call, python=python_call)
        for source in SOURCES:
            for count in counts:
                export = root / "mlp.pt"
                path = root / str(count) / source
                command_call = make_command("evaluate", export, "--data", path, "--cache-dir", next(caches))
                python_call = partial(th.evaluate, export, data=path, cache_dir=next(caches))
                measure_calls(f"evaluate on {count:,} in {source}", command=command_call, python=python_call)


if __name__ == "__main__":
    main()
