"""Time the opening of a directory of small JPEGs beside one pass of torchvision's `ImageFolder` with two workers.

python benchmarks/decode.py [--images 100000] [--side 32] [--repeats 3]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from tune_harness.cache import Cache
from tune_harness.data import open_images
from tune_harness.space.data import DataSpec

CLASS_COUNT = 10


def write_jpegs(directory: Path, count: int, side: int) -> None:
    """Write smooth random images, which compress about as well as photos."""
    rng = np.random.default_rng(0)
    for label in range(CLASS_COUNT):
        (directory / str(label)).mkdir(parents=True)
    for index in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(directory / str(index % CLASS_COUNT) / f"{index}.jpg")


def read_with_torchvision(directory: Path) -> int:
    loader = DataLoader(
        ImageFolder(directory, PILToTensor()), batch_size=256, num_workers=2, multiprocessing_context="fork"
    )
    return sum(len(images) for images, _ in loader)


def decode_and_discard(paths: list[str]) -> int:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            simplejpeg.decode_jpeg(file.readall())
    return len(paths)


def run_decoder_only(paths: list[str]) -> int:
    """Measure the lower bound: two forked processes only read and decode the listed files."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.map(decode_and_discard, [paths[0::2], paths[1::2]]))


def open_directory(directory: Path, cache: Cache) -> int:
    summary = open_images(DataSpec(source=str(directory)), cache).get_summary()
    return summary["train"] + summary["val"] + summary["test"]


def measure_seconds(read: Callable[[], int], count: int) -> float:
    start = time.perf_counter()
    if (read_count := read()) != count:
        raise SystemExit(f"read {read_count} of {count} images")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory, "images")
        write_jpegs(directory, options.images, options.side)
        paths = list(map(str, directory.rglob("*.jpg")))
        for repeat in range(options.repeats):
            read_with_harness = partial(open_directory, directory, Cache(Path(temp_directory, f"cache-{repeat}")))
            readers = {
                "ImageFolder, two workers": partial(read_with_torchvision, directory),
                "the decoder alone": partial(run_decoder_only, paths),
                "first open": read_with_harness,
                "second open": read_with_harness,
            }
            for name, read in readers.items():
                times[name].append(measure_seconds(read, options.images))

    print(f"{options.images:,} JPEGs of {options.side}x{options.side}, median of {options.repeats}")
    baseline = statistics.median(times["ImageFolder, two workers"])
    for name, runs in times.items():
        median = statistics.median(runs)
        print(f"{name:26}{median:7.2f} s  ({min(runs):.2f} to {max(runs):.2f})  {baseline / median:5.1f}x")


if __name__ == "__main__":
    main()
