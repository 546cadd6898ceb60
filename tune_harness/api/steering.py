"""Steering a search from another process, with `enqueue` and `stop`."""

from collections.abc import Iterable
from typing import Any

from tune_harness.errors import InputError, format_option
from tune_harness.experiment import lease, requests
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.requests import EnqueueRequest, StopSearchRequest, StopTrialRequest
from tune_harness.space import Params, build_trial_params


def enqueue_trial(snapshot: ExperimentSnapshot, assignments: Iterable[tuple[str, Any]]) -> Params:
    """Request a trial with the assigned values, and those of the best trial for the other searched keys.

    Returns:
        The params of the trial.

    Raises:
        InputError: A key is not searched, a value is invalid, or the search has that config already.
    """
    best_trial = snapshot.state.get_best_trial()
    params = build_trial_params(snapshot.space, assignments, best_trial.params if best_trial else {})
    for trial in snapshot.state.trials:
        if trial.params == params:
            raise InputError(f"Trial {trial.id} has these values already. Change one with {format_option('set')}.")
    if params in list_enqueued_params(snapshot):
        raise InputError(f"These values are enqueued already. Change one with {format_option('set')}.")
    requests.write_request(snapshot.storage, EnqueueRequest(params))
    return params


def request_stop(snapshot: ExperimentSnapshot, trial_id: str | int | None) -> None:
    """Request the end of one trial, or of the running search if `trial_id` is None.

    Raises:
        InputError: The trial has ended or does not exist, or the search is not running.
    """
    storage = snapshot.storage
    if trial_id is not None:
        trial = snapshot.get_trial(trial_id)
        if trial.ended:
            raise InputError(f"{format_option('trial', trial_id)}: this trial has ended already, as {trial.state}.")
        requests.write_request(storage, StopTrialRequest(trial.id))
    elif lease_name := lease.find_live_lease(storage):
        requests.write_request(storage, StopSearchRequest(lease_name))
    else:
        raise InputError(f"{storage.location} is not running: it is {snapshot.status}.")


def list_enqueued_params(snapshot: ExperimentSnapshot) -> list[Params]:
    """Return the params of the enqueued trials that no driver has created yet."""
    pending = requests.read_requests(snapshot.storage).values()
    return [request.params for request in pending if isinstance(request, EnqueueRequest)]
