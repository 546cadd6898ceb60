"""Separate random streams from one seed."""

import hashlib
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class EpochSeeds:
    """What a task draws one epoch's batches from."""

    order: int
    augment: int

    @classmethod
    def for_epoch(cls, seed: int, epoch: int) -> EpochSeeds:
        return cls(derive_seed(seed, "order", epoch), derive_seed(seed, "augment", epoch))


def derive_seed(seed: int, purpose: str, epoch: int = 0) -> int:
    """Return the 32-bit seed of one random stream. Changing a `purpose` string changes the numbers of every trial."""
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose} {epoch}".encode()).digest()[:4])


def seed_globals(seed: int, device: torch.device) -> None:
    """A user's model may draw from any of these."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def get_host_random_state() -> dict[str, Any]:
    """In types that `weights_only` loads and `==` compares."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state().tolist(),
    }


def get_random_state(device: torch.device) -> dict[str, Any]:
    return {**get_host_random_state(), "cuda": torch.cuda.get_rng_state() if device.type == "cuda" else None}


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"], dtype=torch.uint8))
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])
