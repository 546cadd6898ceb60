"""Running a launch plan: connects the controller, the executor, the display and the user's callbacks."""

import time
from contextlib import suppress

from tune_harness.api.options import Options
from tune_harness.api.request_processor import RequestProcessor
from tune_harness.api.signals import Signals
from tune_harness.cache import Cache
from tune_harness.display.describe import describe_classes, describe_data
from tune_harness.display.progress import ProgressDisplay
from tune_harness.engine import resources
from tune_harness.engine.cache_server import start_cache_server
from tune_harness.engine.callbacks import Callbacks
from tune_harness.engine.cluster import Cluster
from tune_harness.engine.gpu_allocator import GpuAllocator
from tune_harness.engine.resources import TrialResources
from tune_harness.engine.tune_executor import TuneExecutor
from tune_harness.engine.worker import WorkerContext
from tune_harness.errors import HarnessError
from tune_harness.experiment.events import LaunchEnded, SearchStatus
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.writer import JournalWriter
from tune_harness.messages import get_logger
from tune_harness.search.controller import SearchController
from tune_harness.search.plan import LaunchPlan
from tune_harness.trial.runner import Workload

logger = get_logger(__name__)

_LOG_INTERVAL_SECONDS = 30


def execute_plan(
    plan: LaunchPlan,
    writer: JournalWriter,
    workload: Workload,
    cluster: Cluster,
    trial_resources: TrialResources,
    options: Options,
    signals: Signals,
) -> None:
    """Run the trials of a launch whose first event `writer` has, and append its last event."""
    _log_header(plan, writer.snapshot, cluster, trial_resources)
    controller = SearchController(plan, writer)
    request_processor = RequestProcessor(writer, controller)
    log_path = f"logs/launch-{writer.state.launch_count:03d}.log"
    log_time = time.monotonic()

    def write_log() -> None:
        with suppress(OSError):
            writer.storage.write(log_path, cluster.log.read_content(cluster.temp_directory))

    def poll() -> None:
        nonlocal log_time
        writer.raise_if_failed()
        if signals.received:
            controller.halt()
        request_processor.poll()
        callbacks.update()
        display.update()
        if time.monotonic() - log_time > _LOG_INTERVAL_SECONDS:
            log_time = time.monotonic()
            write_log()

    with (
        Callbacks(options.callbacks, options.tensorboard, plan.space, writer) as callbacks,
        ProgressDisplay(writer, controller) as display,
    ):
        try:
            poll()
            context = _create_worker_context(plan, workload, cluster, trial_resources, options)
            allocator = GpuAllocator(trial_resources, is_automatic=options.gpus_per_trial == "auto")
            TuneExecutor(controller, context, allocator, poll).run(cluster, on_setup=signals.reinstall_handlers)
        finally:
            write_log()
        if signals.received or controller.is_stop_requested or controller.abort_error:
            status = SearchStatus.INTERRUPTED
        elif writer.state.get_best_trial():
            status = SearchStatus.FINISHED
        else:
            status = SearchStatus.FAILED
        writer.append(LaunchEnded(state=status, reason=controller.fatal_error or controller.abort_error))
        writer.flush()
    if controller.abort_error:
        raise HarnessError(controller.abort_error)


def _create_worker_context(
    plan: LaunchPlan, workload: Workload, cluster: Cluster, trial_resources: TrialResources, options: Options
) -> WorkerContext:
    cache = Cache.open(options.cache_dir)
    if cluster.is_private:
        return WorkerContext(plan.space, workload, trial_resources.threads, cache, None)
    server = start_cache_server(cache, workload.entries)
    return WorkerContext(plan.space, workload, trial_resources.threads, cache if options.cache_dir else None, server)


def _log_header(
    plan: LaunchPlan, snapshot: ExperimentSnapshot, cluster: Cluster, trial_resources: TrialResources
) -> None:
    slots = resources.format_count(resources.count_slots(trial_resources), "trial")
    logger.info(f"Cluster: {cluster.name}, {resources.describe_nodes()}. {slots} at a time, each on {trial_resources}.")
    summary = snapshot.manifest["data"]
    title = "Data:" if plan.space.is_builtin else "Trials:"
    logger.info(f"{title:8} {describe_data(plan.space, summary)}")
    if summary.get("classes"):
        logger.info(f"Classes: {describe_classes(summary['classes'])}")
    note = ""
    if snapshot.events:
        ended_count = sum(trial.ended for trial in snapshot.state.trials)
        note = f" (continuing; {resources.format_count(ended_count, 'trial')} ended)"
    logger.info(f"Output:  {snapshot.storage.location}{note}")
