"""The `Sampler` protocol, and one implementation for each value of `search.sampler`."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from tune_harness.space import Domain, Params, Space

_RANDOM_CANDIDATE_COUNT = 100


@dataclass(frozen=True)
class Observations:
    """The params of the trials so far. Samplers see only ranks, so a metric's scale and outliers have no effect."""

    ranked: Sequence[Params]
    """The trials that have a result, best first."""
    pending: Sequence[Params]
    """The unfinished trials that have no result yet."""
    warm_start: Sequence[Params]
    """The trials of `search.warm_start`, best first. A value may be missing, or outside its range."""


@dataclass(frozen=True)
class SampleRequest:
    """All that a sampler may use to propose one trial's params."""

    space: Space
    index: int
    """The number of trials that were sampled before."""
    fixed: Params
    """The values of the enumerated domains, which every candidate must keep."""
    generator: random.Random
    """Seeded by the space's seed and `index`."""
    get_observations: Callable[[], Observations]
    """Ranks all trials, which only a model-based sampler needs."""


class Sampler(Protocol):
    """Proposes params. It keeps no state, so a resumed search samples what an uninterrupted one would."""

    enumerates_all_domains: ClassVar[bool]
    """Whether `SampleRequest.fixed` has every domain, or only those of kind `grid`."""

    def iter_candidates(self, request: SampleRequest) -> Iterator[Params]:
        """Propose params for the next trial.

        Args:
            request: The space, the observations and the random generator.

        Returns:
            A finite iterator of candidates, best first. The caller takes the first that no trial has.
        """


class RandomSampler:
    """Samples each domain independently and uniformly on its scale."""

    enumerates_all_domains: ClassVar[bool] = False

    def iter_candidates(self, request: SampleRequest) -> Iterator[Params]:
        def sample_value(domain: Domain) -> float:
            if domain.key in request.fixed:
                return request.fixed[domain.key]
            return domain.from_quantile(request.generator.random())

        for _ in range(_RANDOM_CANDIDATE_COUNT):
            yield request.space.sample_params(sample_value)


class GridSampler:
    """Enumerates every combination of the domains."""

    enumerates_all_domains: ClassVar[bool] = True

    def iter_candidates(self, request: SampleRequest) -> Iterator[Params]:
        yield request.space.sample_params(lambda domain: request.fixed[domain.key])


class BayesSampler:
    """Samples a Latin hypercube, and then maximizes the expected improvement under a Gaussian process."""

    enumerates_all_domains: ClassVar[bool] = False

    def iter_candidates(self, request: SampleRequest) -> Iterator[Params]:
        if _has_free_domain(request.space):
            from tune_harness.search import bayes  # NumPy is slow to import, and a grid does not need it.

            seed = request.generator.getrandbits(32)
            observed = request.get_observations()
            warm_start_count = len(observed.warm_start)
            is_in_design = request.index + warm_start_count < bayes.DESIGN_SIZE
            if is_in_design or len(observed.ranked) + warm_start_count < bayes.MIN_OBSERVATIONS:
                yield bayes.get_design_point(request.space, request.index, request.fixed)
            else:
                yield from bayes.rank_candidates(
                    request.space, observed.ranked, observed.warm_start, observed.pending, request.fixed, seed
                )
        yield from RandomSampler().iter_candidates(request)


class TpeSampler:
    """Samples at random, and then asks Optuna's multivariate tree-structured Parzen estimator."""

    enumerates_all_domains: ClassVar[bool] = False

    def iter_candidates(self, request: SampleRequest) -> Iterator[Params]:
        if _has_free_domain(request.space):
            from tune_harness.search import tpe  # Optuna is slow to import.

            seed = request.generator.getrandbits(32)
            observed = request.get_observations()
            if len(observed.ranked) >= tpe.MIN_OBSERVATIONS:
                yield tpe.suggest_params(request.space, observed.ranked, observed.pending, request.fixed, seed)
        yield from RandomSampler().iter_candidates(request)


SAMPLERS: Mapping[str, type[Sampler]] = {
    "auto": BayesSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}
"""By the value of `search.sampler`."""


def _has_free_domain(space: Space) -> bool:
    return any(domain.kind != "grid" for domain in space.domains.values())
