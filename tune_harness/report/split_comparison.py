"""Whether two experiments were scored on the same samples."""

from typing import Literal

from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.report.noise import get_sample_count

type SplitRelation = Literal["same", "different", "absent", "unknown"]


def compare_split(first: ExperimentSnapshot, second: ExperimentSnapshot, split: str) -> SplitRelation:
    """Return the relation between the `split`, "val" or "test", of two experiments. "absent" if both lack it.

    The data fingerprint also covers the training samples and the input shape, so only its equality is evidence.
    """
    if not (first.space.is_builtin and second.space.is_builtin):
        return "unknown"
    snapshots = (first, second)
    if all(split in snapshot.manifest.get("data", {}) for snapshot in snapshots):
        sample_counts = {get_sample_count(snapshot, split) for snapshot in snapshots}
        if len(sample_counts) > 1:
            return "different"
        if sample_counts == {0}:
            return "absent"
    fingerprints = {snapshot.manifest.get("fingerprints", {}).get("data") for snapshot in snapshots}
    if len(fingerprints) == 1 and None not in fingerprints:
        return "same"
    digests = {snapshot.manifest.get("split_digests", {}).get(split) for snapshot in snapshots}
    if None in digests:
        return "unknown"
    return "same" if len(digests) == 1 else "different"
