"""Starting or continuing a search: first all checks, then the experiment's lease, then the trials."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tune_harness.api import continuation, default_directory
from tune_harness.api.options import Options
from tune_harness.api.provenance import get_command, get_versions
from tune_harness.api.signals import Interrupted, Signals
from tune_harness.cache import Cache
from tune_harness.engine.cluster import Cluster, open_cluster
from tune_harness.engine.discovery import LOCAL_CLUSTER, choose_address
from tune_harness.engine.worker_prestart import WorkerPrestartConfig
from tune_harness.errors import InputError, format_option
from tune_harness.experiment import recovery
from tune_harness.experiment.events import LaunchStarted, SearchStatus
from tune_harness.experiment.identity import Identity
from tune_harness.experiment.lease import Lease
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import ExperimentSnapshot, has_experiment, write_manifest
from tune_harness.experiment.storage import Storage
from tune_harness.experiment.writer import JournalWriter
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.warm_start import load_warm_start_params
from tune_harness.space import CommandConfig, Params, Space
from tune_harness.trial.runner import Workload
from tune_harness.trial.workloads import open_workload

if TYPE_CHECKING:
    from tune_harness.engine.resources import TrialResources

logger = get_logger(__name__)

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class LaunchRequest:
    """What the user asked for."""

    space: Space
    out: Location | None
    """The experiment's location, or None for the default directory."""
    options: Options
    parent: ExperimentSnapshot | None = None
    """For `retrain`, the search whose trial is trained again."""


def launch_search(request: LaunchRequest, snapshot: ExperimentSnapshot | None = None) -> ExperimentSnapshot:
    """Run a search until it has finished or failed, and return its experiment.

    Args:
        request: The search.
        snapshot: The experiment at `request.out`, if the caller has read it already.

    Raises:
        InputError: The request is invalid, or `out` holds another experiment.
        Interrupted: A signal stopped the search.
    """
    with Signals() as signals, ExitStack() as stack:
        snapshot = _Launcher(request, signals, stack).run(snapshot)
    if signals.received and snapshot.status == SearchStatus.INTERRUPTED:
        raise Interrupted(signals.received, snapshot.storage.location)
    return snapshot


def resume_search(location: Location, overrides: Iterable[tuple[str, Any]], options: Options) -> ExperimentSnapshot:
    """Continue the experiment at `location` with its recorded space, after applying `overrides` to that."""
    snapshot = ExperimentSnapshot.open(location)
    space = snapshot.space.apply_overrides(overrides)
    require_objects(space)
    is_extended = snapshot.status == SearchStatus.FINISHED and space.trials > snapshot.space.trials
    if options.time_budget is None and not is_extended:
        options = replace(options, time_budget=snapshot.state.launch.time_budget)
    return launch_search(LaunchRequest(space, location, options), snapshot)


def require_objects(space: Space) -> None:
    """Raise `InputError` if the space names a Python object of an earlier launch that was not passed again."""
    if placeholders := space.find_placeholders():
        key, value = next(iter(placeholders.items()))
        section = key.partition(".")[0]
        remedy = "by calling run() as before"
        if section in ("data", "model", "task", "objective"):
            remedy = f"as {format_option(section)}"
        raise InputError(f"{key} was {value}, an object from Python. Pass it again, {remedy}.")


class _Launcher:
    """The steps of one launch. Modules that import Ray are imported only after `open_cluster` has set it up."""

    def __init__(self, request: LaunchRequest, signals: Signals, stack: ExitStack) -> None:
        self._start_time = time.monotonic()
        self._request = request
        self._signals = signals
        self._stack = stack
        self._cache = Cache.open(request.options.cache_dir)
        self._address = choose_address(request.options.address)
        self._cluster: Cluster | None = None
        self._resources: TrialResources | None = None
        self._warm_start_params: list[Params] | None = None

    def run(self, snapshot: ExperimentSnapshot | None) -> ExperimentSnapshot:
        request = self._request
        storage = snapshot.storage if snapshot else None
        if storage is None and request.out is not None:
            storage = open_storage(request.out)
            snapshot = _read_experiment(storage)
        will_train = snapshot is None or snapshot.status not in (SearchStatus.FINISHED, SearchStatus.RUNNING)
        if self._address == LOCAL_CLUSTER and will_train:
            self._open_cluster()  # It starts while the data is opened.

        format_version = self._choose_format(snapshot, storage)
        workload = open_workload(request.space, self._cache, format_version)
        identity = Identity(request.space, workload.fingerprints)
        if storage is None:
            storage = default_directory.open_default_storage(identity)
            snapshot = _read_experiment(storage)
        manifest = None
        if snapshot is None:
            manifest = self._build_manifest(workload, format_version)
            self._resolve_resources(recorded_threads=None)

        lease = _acquire_lease(storage)
        try:
            self._signals.defer_interrupts()
            if manifest and not has_experiment(storage):
                write_manifest(storage, manifest)
            snapshot = snapshot or ExperimentSnapshot(storage)
            snapshot.refresh()
            continuation.check_identity(identity, snapshot)
            workload.verify_files(snapshot.state.file_digests)
            self._continue_experiment(snapshot, lease, workload)
        finally:
            lease.release()
        snapshot.refresh()
        return snapshot

    def _choose_format(self, snapshot: ExperimentSnapshot | None, storage: Storage | None) -> int:
        """Return the format whose rules apply: an existing experiment's, or for a retraining its search's."""
        if source := snapshot or self._request.parent:
            return source.manifest["format"]
        if storage is None:
            return default_directory.find_format(self._request.space, self._cache)
        return FORMAT_VERSION

    def _build_manifest(self, workload: Workload, format_version: int) -> dict[str, Any]:
        """Run the checks for a new experiment, and return its `experiment.json`."""
        space = self._request.space
        description = workload.run_preflight(space, self._cache)
        self._load_warm_start()
        for notice in description.notices:
            logger.warning(notice)
        manifest = {
            "format": format_version,
            "name": space.name,
            "space": space.to_json_dict(),
            "metric": description.objective.metric,
            "mode": description.objective.mode,
            **description.manifest_fields,
            "command": get_command(),
            "versions": get_versions(),
        }
        if parent := self._request.parent:
            manifest["search_metric"] = parent.search_metric
        return manifest

    def _continue_experiment(self, snapshot: ExperimentSnapshot, lease: Lease, workload: Workload) -> None:
        options = self._request.options
        space = continuation.keep_trial_count(self._request.space, snapshot)
        # Without the user's Python objects, which reach the workers once, inside the workload.
        space = Space(space.to_json_dict(), space.name)
        recovery.truncate_partial_record(snapshot)
        recovery.remove_orphans(snapshot)
        with closing(JournalWriter(snapshot, lease, space.base.checkpoints, self._start_time)) as writer:
            recovery.verify_checkpoints(writer)
            continuation.requeue_failed_trials(writer, options)
            if continuation.has_work(writer, space, options):
                first_placement = writer.state.first_placement
                resources = self._resolve_resources(first_placement.threads if first_placement else None)
                has_test_split = bool(snapshot.manifest["data"].get("test"))
                plan = LaunchPlan(space, options.seconds, has_test_split, saves_every_epoch=space.is_builtin)

                from tune_harness.api.execution import execute_plan

                writer.append(self._create_launch_event(plan, snapshot))
                execute_plan(plan, writer, workload, self._open_cluster(), resources, options, self._signals)
            writer.flush()

    def _create_launch_event(self, plan: LaunchPlan, snapshot: ExperimentSnapshot) -> LaunchStarted:
        recorded_source = snapshot.space.base.search.warm_start
        if snapshot.state.launch_count and plan.space.base.search.warm_start in (None, recorded_source):
            warm_start_params = snapshot.state.launch.warm_start_params
        else:
            warm_start_params = self._load_warm_start()
        return LaunchStarted(
            space=plan.space.to_json_dict(),
            time_budget=plan.time_budget,
            warm_start_params=warm_start_params,
            command=get_command(),
            versions=get_versions(),
        )

    def _load_warm_start(self) -> list[Params]:
        space = self._request.space
        if self._warm_start_params is None and (location := space.base.search.warm_start):
            self._warm_start_params = load_warm_start_params(location, space)
        return self._warm_start_params or []

    def _open_cluster(self) -> Cluster:
        if self._cluster is None:
            options = self._request.options
            space = self._request.space
            needs_torch = not isinstance(space.base, CommandConfig)
            prestart_config = WorkerPrestartConfig(space.trials, options.cpus_per_trial, options.gpus, needs_torch)
            self._cluster = self._stack.enter_context(open_cluster(self._address, prestart_config))
        return self._cluster

    def _resolve_resources(self, recorded_threads: int | None) -> TrialResources:
        """Wait for the cluster, and check that it can run a trial."""
        if self._resources is None:
            cluster = self._open_cluster()
            cluster.started.result()
            self._signals.reinstall_handlers()

            from tune_harness.engine.nodes import check_nodes
            from tune_harness.engine.resources import choose_trial_resources

            options = self._request.options
            self._resources = choose_trial_resources(options.cpus_per_trial, options.gpus, recorded_threads)
            if not cluster.is_private:
                check_nodes(self._resources)
        return self._resources


def _read_experiment(storage: Storage) -> ExperimentSnapshot | None:
    try:
        return ExperimentSnapshot(storage) if has_experiment(storage) else None
    except OSError as error:
        raise InputError(f"{format_option('out')}: can't read {storage.location}: {error.strerror or error}") from None


def _acquire_lease(storage: Storage) -> Lease:
    try:
        return Lease(storage)
    except OSError as error:
        raise InputError(f"Can't write to {storage.location}: {error.strerror or error}.") from None
