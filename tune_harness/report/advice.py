"""Advice: the results of the diagnostics, as sentences that state their evidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tune_harness.display.describe import describe_score, format_value
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.report import space_diagnostics, training_diagnostics
from tune_harness.report.domains import format_domain_value, get_levels
from tune_harness.report.scores import Score, find_test_gap
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.space import CommandConfig, Range
from tune_harness.space.command_template import list_placeholders


@dataclass(frozen=True)
class Advice:
    """Its fields are those of `advice` in `report --json`."""

    kind: Literal["test_gap", "boundary", "divergence", "noise", "train_longer", "train_shorter", "no_effect"]
    key: str | None
    """The setting that it is about, if any."""
    text: str


def get_advice(snapshot: ExperimentSnapshot) -> list[Advice]:
    """Analyze an experiment, and return its advice."""
    return list_advice(SearchAnalysis(snapshot))


def list_advice(analysis: SearchAnalysis) -> list[Advice]:
    """Return the advice of all diagnostics. Each gives none if the data that it needs is absent."""
    # The training loss always decreases, so it supports no advice.
    if not analysis.has_validation:
        return []
    return [
        *_iter_test_gap_advice(analysis),
        *_iter_boundary_advice(analysis),
        *_iter_outside_range_advice(analysis),
        *_iter_divergence_advice(analysis),
        *_iter_tie_advice(analysis),
        *iter_epoch_count_advice(analysis),
        *_iter_no_effect_advice(analysis),
        *_iter_trial_count_advice(analysis),
    ]


def iter_epoch_count_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    """Yield the advice to train for more or for fewer epochs, if one applies."""
    subject = "The best trial" if len(analysis.top_trials) == 1 else "The best trials"
    metric = analysis.objective.metric
    match training_diagnostics.check_epoch_count(analysis):
        case training_diagnostics.LateImprovement(start_epoch, epoch_count, gain):
            config = analysis.space.base
            method = "with `retrain`"
            if isinstance(config, CommandConfig) and "epochs" not in list_placeholders(config.command):
                method = "both in the command and in `epochs`"
            yield Advice(
                "train_longer",
                "epochs",
                f"{subject} had not stopped improving: {metric} gained {describe_score(gain)} after epoch "
                f"{start_epoch} of {epoch_count}. Train for longer, such as {2 * epoch_count} epochs {method}.",
            )
        case training_diagnostics.EarlyPeak(peak_epoch, epoch_count, decline):
            yield Advice(
                "train_shorter",
                "epochs",
                f"{subject} peaked at about epoch {peak_epoch} of {epoch_count}, and {metric} then got worse by "
                f"{describe_score(decline)}. Train for fewer epochs, or regularize more.",
            )


def _iter_test_gap_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    if gap := find_test_gap(analysis):
        validation, test = gap
        yield Advice(
            "test_gap",
            None,
            f"The test {test.metric}, {_format_score(test)}, is worse than the validation {validation.metric}, "
            f"{_format_score(validation)}, beyond both 95% intervals. Expect the test score on new data. The "
            "validation split may share sources with the training split (see data.groups), the test split may have "
            "another distribution, or the search may have overfitted a small validation split.",
        )


def _format_score(score: Score) -> str:
    return f"{describe_score(score.value)} ({' to '.join(map(describe_score, score.interval or ()))})"


def _iter_boundary_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    for optimum in space_diagnostics.find_boundary_optima(analysis):
        assert analysis.best_trial
        domain = optimum.domain
        if isinstance(domain, Range):
            values = [domain.low, domain.high]
            extended_bound = domain.format_value(optimum.extended_bound)
        else:
            values = get_levels(domain) or []
            extended_bound = optimum.extended_bound
        best_value = format_domain_value(domain, analysis.best_trial.params[domain.key])
        bounds = f"{format_domain_value(domain, values[0])} to {format_domain_value(domain, values[-1])}"
        if domain != analysis.space.domains[domain.key]:
            bounds += ", with the enqueued trials"
        side, direction = ("upper", "up") if optimum.is_upper else ("lower", "down")
        yield Advice(
            "boundary",
            domain.key,
            f"The best {domain.key}, {best_value}, lies at the {side} edge of its range ({bounds}), and the score "
            f"was still improving toward that edge. Search {direction} to {format_value(extended_bound)}.",
        )


def _iter_outside_range_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    best_params = analysis.best_trial.params if analysis.best_trial else {}
    for key, value in best_params.items():
        domain = analysis.space.domains[key]
        if isinstance(domain, Range) and not domain.low <= value <= domain.high:
            yield Advice(
                "boundary",
                key,
                f"The best {key}, {format_domain_value(domain, value)}, was enqueued and lies outside its range "
                f"({format_domain_value(domain, domain.low)} to {format_domain_value(domain, domain.high)}), where "
                "the sampler does not go. Search a range that includes it.",
            )


def _iter_divergence_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    key = None
    sentences = []
    if training_diagnostics.is_divergence_frequent(analysis):
        counts = f"{len(analysis.diverged):,} of {len(analysis.diverged) + len(analysis.ranking):,} trials diverged"
        if region := training_diagnostics.find_divergence_region(analysis):
            key = region.domain.key
            sentences.append(
                f"{counts}, among them {region.diverged_count:,} of the {region.trial_count:,} with {key} "
                f"{region.relation} {format_domain_value(region.domain, region.value)}. Exclude that part of the space."
            )
        elif analysis.space.is_builtin:
            sentences.append(f"{counts}. Try lower learning rates, a warm-up or clip_norm.")
        else:
            sentences.append(f"{counts}: they reported a value that is not finite. No single setting explains it.")
    if nearby := training_diagnostics.find_nearby_divergence(analysis):
        key = key or nearby.key
        sentences.append(
            f"The best {nearby.key}, {format_value(nearby.best_lr)}, is next to {format_value(nearby.diverged_lr)}, "
            f"at which trial {nearby.trial.id} diverged, so another seed may diverge too. A longer warm-up or "
            "clip_norm makes that less likely."
        )
    if sentences:
        yield Advice("divergence", key, " ".join(sentences))


def _iter_tie_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    tied_trials = training_diagnostics.find_tied_trials(analysis)
    if not tied_trials:
        return
    subject = f"Trial {tied_trials[0].id} is" if len(tied_trials) == 1 else f"{len(tied_trials):,} other trials are"
    if training_diagnostics.is_best_trial_replicated(analysis):
        reference = "the best mean"
        remedy = "validate on more data"
    else:
        reference = "the best"
        remedy = "validate on more data, or rerun them on fresh seeds (search.confirm: 3)"
    yield Advice(
        "noise",
        None,
        f"{subject} behind {reference} by less than the noise ({analysis.noise.size:.2g}, from "
        f"{analysis.noise.source}), so their order may be random. To distinguish them, {remedy}.",
    )


def _iter_no_effect_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    for domain in space_diagnostics.find_ineffective_domains(analysis):
        completed_count = sum(domain.key in trial.params for trial in analysis.completed)
        yield Advice(
            "no_effect",
            domain.key,
            f"{domain.key} made no difference in {completed_count:,} completed trials across its range: near the "
            f"best score, its values lie within about {analysis.margin:.2g} of each other in "
            f"{analysis.objective.metric}. Set it to a constant, and spend the trials on the other settings.",
        )


def _iter_trial_count_advice(analysis: SearchAnalysis) -> Iterator[Advice]:
    if space_diagnostics.has_too_few_trials(analysis):
        yield Advice(
            "noise",
            None,
            f"Too few trials to determine which settings matter or whether the ranges are right: "
            f"{len(analysis.ranking)} with a score, {len(analysis.completed)} of them completed. This space needs "
            f"{analysis.required_trial_count}.",
        )
