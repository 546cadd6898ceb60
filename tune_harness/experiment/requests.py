"""Requests from other processes. Each is a file under `requests/`, so that only the driver writes the journal."""

import json
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import ClassVar

from tune_harness.experiment.storage import Storage
from tune_harness.space import Params

_DIRECTORY = "requests"


@dataclass(frozen=True)
class EnqueueRequest:
    type: ClassVar[str] = "enqueue"
    params: Params


@dataclass(frozen=True)
class StopTrialRequest:
    type: ClassVar[str] = "stop_trial"
    trial: str


@dataclass(frozen=True)
class StopSearchRequest:
    type: ClassVar[str] = "stop_search"
    lease: str
    """The lease of the driver to stop, so that a request that it never read does not stop a later one."""


type Request = EnqueueRequest | StopTrialRequest | StopSearchRequest

_REQUEST_CLASSES = {
    request_class.type: request_class for request_class in (EnqueueRequest, StopTrialRequest, StopSearchRequest)
}


def write_request(storage: Storage, request: Request) -> None:
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    storage.write(f"{_DIRECTORY}/{name}", json.dumps({"type": request.type, **asdict(request)}).encode())


def read_requests(storage: Storage) -> dict[str, Request]:
    """Return the requests that no driver has deleted yet, by name, oldest first. Other files are ignored."""
    requests: dict[str, Request] = {}
    for name in storage.list_directory(_DIRECTORY):
        if name.endswith(".json"):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
                values = json.loads(storage.read(f"{_DIRECTORY}/{name}"))
                requests[name] = _REQUEST_CLASSES[values.pop("type")](**values)
    return requests


def delete_request(storage: Storage, name: str) -> None:
    storage.delete(f"{_DIRECTORY}/{name}")
