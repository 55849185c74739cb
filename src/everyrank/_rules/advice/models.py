"""Puts the ranks' observations of each model together, and tells which ranks train it on divided data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from everyrank._rules.advice.observations import (
    EXCHANGES,
    REDUCTIONS,
    Averaged,
    End,
    ModelKey,
    ModelTraffic,
    Observations,
    Parameter,
    Pass,
    Phase,
    Traffic,
    of_kind,
)


@dataclass
class Weight:
    """One parameter, by rank."""

    parameters: dict[int, Parameter] = field(default_factory=dict)
    ends: dict[int, End] = field(default_factory=dict)
    model: Model | None = None
    """None if no backward pass reached it, as with an optimizer's own flat copy."""

    @property
    def parameter(self) -> Parameter:
        return next(iter(self.parameters.values()))

    def began_equal(self, ranks: tuple[int, ...]) -> bool:
        known = [self.parameters[rank].first for rank in ranks if rank in self.parameters]
        return len(known) == len(ranks) and len(set(known)) == 1

    def ends_unequal(self, ranks: tuple[int, ...]) -> bool | None:
        """None if that is not known."""
        if not self.ends.keys() >= set(ranks):
            return None
        return not set.intersection(*(set(self.ends[rank].digests) for rank in ranks))


@dataclass
class Model:
    key: ModelKey
    passes: dict[int, dict[int, Pass]] = field(default_factory=dict)
    """By number and rank."""
    weights: dict[Hashable, Weight] = field(default_factory=dict)
    calls: defaultdict[Phase, set[Traffic]] = field(default_factory=lambda: defaultdict(set))
    averaged: bool = False

    def has_inputs(self, rank: int) -> bool:
        return any(rank in by_rank and by_rank[rank].forward.inputs for by_rank in self.passes.values())

    def calls_among(self, ranks: tuple[int, ...]) -> set[str]:
        return {call.op for call in set().union(*self.calls.values()) if _connects(call, ranks)}

    @cached_property
    def declared_groups(self) -> set[tuple[int, ...]]:
        """The sets of ranks over which DDP or FSDP reduces the gradients."""
        every = (one for weight in self.weights.values() for one in weight.parameters.values())
        by_ddp = {one.replicas for one in every if one.replicas and one.shard is None}
        return by_ddp | {call.members for call in self.calls["backward"] if call.of_gradients}

    def reducing_groups(self) -> set[tuple[int, ...]]:
        """Those over which ZeRO or hand-written code may. Tensor parallelism reduces in the forward too."""
        backward, forward = (
            {call.members for call in calls if call.op in REDUCTIONS}
            for calls in (self.calls["backward"], self.calls["forward"])
        )
        return backward - forward

    def data_parallel(self) -> list[tuple[int, ...]]:
        """The sets of ranks that reduce gradients with each other, and share no other work."""
        groups = self.declared_groups | {
            ranks for ranks in self.reducing_groups() if self._is_whole_on(ranks)
        }
        # Context parallelism gives ranks one batch and averages their gradients, but they trade activations.
        others = [call for call in self.calls["forward"] if call.members not in groups]
        others += (call for call in set().union(*self.calls.values()) if call.op in EXCHANGES)
        return sorted(
            group for group in groups if len(group) > 1 and not any(_connects(call, group) for call in others)
        )

    def sharing_only_gradients(self) -> list[tuple[int, ...]]:
        """The sets over which DDP reduces, if the ranks trade nothing else, as shards of a weight would."""
        every = set().union(*self.calls.values())
        others = [call for call in every if call.op not in ("all_reduce", "broadcast")]
        others += (call for call in self.calls["forward"] if call.op == "all_reduce")
        # The calls before the first pass are never seen.
        if others or len(self.passes) < 2:
            return []
        return [ranks for ranks in sorted(self.declared_groups) if len(ranks) > 1]

    def _is_whole_on(self, ranks: tuple[int, ...]) -> bool:
        """Whether all these ranks compute with the same weights."""
        own = [weight for weight in self.weights.values() if ranks[0] in weight.parameters]
        return bool(own) and all(
            weight.parameter.shard is None
            and (
                weight.began_equal(ranks) if (unequal := weight.ends_unequal(ranks)) is None else not unequal
            )
            for weight in own
        )


def _connects(call: Traffic, ranks: tuple[int, ...]) -> bool:
    return len(set(ranks).intersection(call.members)) > 1


def assemble(observations: Observations) -> tuple[list[Model], dict[Hashable, Weight]]:
    weights: dict[Hashable, Weight] = {}
    for rank, parameter in of_kind(observations, Parameter):
        weights.setdefault(parameter.key, Weight()).parameters[rank] = parameter
    for rank, end in of_kind(observations, End):
        weights[end.key].ends[rank] = end
    models: dict[ModelKey, Model] = {}
    for rank, one in of_kind(observations, Pass):
        model = models.setdefault(one.model, Model(one.model))
        model.passes.setdefault(one.number, {})[rank] = one
        for key in one.reached:
            model.weights[key], weights[key].model = weights[key], model
    for _, traffic in of_kind(observations, ModelTraffic):
        models[traffic.model].calls[traffic.phase] |= traffic.calls
    for _, averaged in of_kind(observations, Averaged):
        models[averaged.model].averaged = True
    return list(models.values()), weights
