"""Copying cache entries (data, code, initial weights) from the driver's disk to each other node, once."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_harness.cache import Cache

_CHUNK_BYTES = 2**25


class CacheServer:
    """An actor on the driver's node that serves the files of the entries `keys`, and no others."""

    def __init__(self, cache: Cache, keys: Iterable[str]) -> None:
        self._files = {
            key: {
                str(file.relative_to(cache.get_path(key))): file
                for file in cache.get_path(key).rglob("*")
                if file.is_file()
            }
            for key in keys
        }

    def get_file_sizes(self, key: str) -> dict[str, int]:
        return {name: file.stat().st_size for name, file in self._files[key].items()}

    def read_chunk(self, key: str, name: str, offset: int) -> bytes:
        with self._files[key][name].open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)


def start_cache_server(cache: Cache, keys: Iterable[str]) -> Any:
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 3, "max_concurrency": 4}
    return ray.remote(CacheServer).options(scheduling_strategy=driver_node, **options).remote(cache, list(keys))


def fetch_entries(server: Any, keys: Iterable[str], cache: Cache) -> None:
    """Copy the entries that this node's `cache` lacks."""
    for key in keys:
        cache.ensure_entry(key, partial(_fetch_entry, server, key))


def _fetch_entry(server: Any, key: str, directory: Path) -> None:
    for name, size in ray.get(server.get_file_sizes.remote(key)).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (directory / name).open("wb") as file:
            for offset in range(0, size, _CHUNK_BYTES):
                file.write(ray.get(server.read_chunk.remote(key, name, offset)))
