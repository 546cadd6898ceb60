"""Telling a hung job from a slow one, by the intervals between the results of this launch."""

from tune_harness.messages import get_logger
from tune_harness.space.durations import format_duration

logger = get_logger(__name__)

_MIN_UNRESPONSIVE_SECONDS = 10.0
_UNRESPONSIVE_FACTOR = 2
_MIN_STALLED_SECONDS = 120.0
_STALLED_FACTOR = 10


class Watchdog:
    """Tracks when each active job last returned a result. All times are seconds on one clock."""

    def __init__(self) -> None:
        self._activity_times: dict[str, float] = {}
        self._logged_ids: set[str] = set()
        self._max_interval = 0.0

    def add_job(self, trial_id: str, now: float) -> None:
        self._activity_times[trial_id] = now

    def remove_job(self, trial_id: str) -> None:
        del self._activity_times[trial_id]

    def record_activity(self, trial_id: str, now: float) -> None:
        self._max_interval = max(self._max_interval, now - self._activity_times[trial_id])
        self._activity_times[trial_id] = now

    def is_unresponsive(self, trial_id: str, now: float) -> bool:
        """Return whether a job that must end has been silent for too long to wait for its checkpoint."""
        limit = max(_MIN_UNRESPONSIVE_SECONDS, _UNRESPONSIVE_FACTOR * self._max_interval)
        return now - self._activity_times[trial_id] > limit

    def is_stalled(self, trial_id: str, now: float) -> bool:
        """Return whether a job has been silent for far longer than any other."""
        return now - self._activity_times[trial_id] > max(_MIN_STALLED_SECONDS, _STALLED_FACTOR * self._max_interval)

    def log_stalled_jobs(self, now: float) -> None:
        """Log a warning for each stalled job, once."""
        for trial_id, activity_time in self._activity_times.items():
            if trial_id not in self._logged_ids and self.is_stalled(trial_id, now):
                self._logged_ids.add(trial_id)
                logger.warning(
                    f"Trial {trial_id} has reported no progress for {format_duration(now - activity_time)}, and may be "
                    "stalled. search.trial_timeout sets a limit on a trial's time."
                )
