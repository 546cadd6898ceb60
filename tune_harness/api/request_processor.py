"""The driver's side of `enqueue` and `stop`."""

import time
from contextlib import suppress

from tune_harness.errors import InputError
from tune_harness.experiment import requests
from tune_harness.experiment.requests import EnqueueRequest, StopSearchRequest, StopTrialRequest
from tune_harness.experiment.writer import JournalWriter
from tune_harness.messages import get_logger
from tune_harness.search.controller import SearchController

logger = get_logger(__name__)

_POLL_SECONDS = 1.0


class RequestProcessor:
    """Passes requests to the controller. A request is deleted only after its event is stored, so none is lost."""

    def __init__(self, writer: JournalWriter, controller: SearchController) -> None:
        self._writer = writer
        self._controller = controller
        self._poll_time = -_POLL_SECONDS

    def poll(self) -> None:
        """Process the new requests, at most once a second. A storage error only delays them."""
        if time.monotonic() - self._poll_time < _POLL_SECONDS:
            return
        self._poll_time = time.monotonic()
        storage = self._writer.storage
        with suppress(OSError):
            for name, request in requests.read_requests(storage).items():
                self._process_request(request)
                self._writer.flush()
                requests.delete_request(storage, name)

    def _process_request(self, request: requests.Request) -> None:
        match request:
            case EnqueueRequest():
                try:
                    self._controller.enqueue_trial(request.params)
                except (InputError, LookupError) as error:
                    logger.warning(f"An enqueued config is not valid for this search, and is dropped: {error}")
            case StopTrialRequest():
                self._controller.stop_trial(request.trial)
            case StopSearchRequest() if request.lease == self._writer.lease.name:
                logger.info("Stopping on request.")
                self._controller.stop_search()
