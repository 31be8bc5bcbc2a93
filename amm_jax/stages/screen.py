"""Prepares `verify` for claimants who choose the image and its label.

The audit's non-members show what random false claims look like. Here the target also meets records
that it gets wrong, and altered ones, all under its own label: the claims that flatter it most.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from amm_jax import measurements
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.split import Split
from amm_jax.defence import novelty, robust
from amm_jax.digest import seed_from
from amm_jax.runtime.runner import Runner
from amm_jax.scores import attacks
from amm_jax.scores import robust as robust_scores
from amm_jax.stages.measure import ask, measure
from amm_jax.stages.queries import Queries
from amm_jax.stages.train import Ensemble
from amm_jax.views import Moves

RELABELLED = "relabelled"
_SEARCHED, _RELABELLED, _ALTERED, _LEARNED = 12_000, 1500, 1000, 2000
_MEMBERS = 2000
_CHUNK = 50


class Evidence(NamedTuple):
    """Of each claim. An image that is unlike the audited data has a strength of minus infinity."""

    robust: Float[np.ndarray, " n"]
    imprint: Float[np.ndarray, " n"]
    strength: Float[np.ndarray, " n"]


class Screen(NamedTuple):
    novelty: novelty.Novelty
    members: Evidence
    chosen: dict[str, Evidence]  # false claims of each kind


def _chunks(images: Rows, alteration: str | None) -> Iterator[novelty.Pixels]:
    for start in range(0, len(images), _CHUNK):
        chunk = images[start : start + _CHUNK]
        yield novelty.altered(alteration, chunk, start) if alteration else chunk


def summaries(images: Rows, alteration: str | None = None) -> np.ndarray:
    return np.concatenate([novelty.summary(chunk) for chunk in _chunks(images, alteration)])


@dataclasses.dataclass(frozen=True)
class Examiner:
    runner: Runner
    models: Ensemble
    parameters: robust.Parameters
    secret: Moves
    references: int

    def examine(self, gate: novelty.Novelty, sets: Sequence[Queries], what: str) -> Evidence:
        """Of the records of all the sets, one after the other."""
        needs = robust_scores.needs(self.secret, self.references)
        measured = measurements.concatenate(measure(self.runner, self.models, needs, sets, what))
        scores, detections = robust.scores(self.parameters, robust_scores.answers(measured))
        looks = np.concatenate([summaries(queries.images.rows) for queries in sets if len(queries)])
        strength = robust_scores.strength(self.parameters, measured)
        strength[novelty.is_unlike(gate, looks)] = -np.inf
        return Evidence(np.asarray(scores), np.asarray(detections), strength)

    def _under_own_label(self, queries: Queries) -> Queries:
        answers = ask(self.runner, attacks.queries(1, False, 0), self.models.target, queries)
        return dataclasses.replace(queries, labels=answers["predicted"][:, 0])

    def _altered(self, gate: novelty.Novelty, name: str, queries: Queries) -> Queries:
        """Only those that pass for typical need the models."""
        pixels = np.concatenate(list(_chunks(queries.images.rows, name)))
        typical = np.flatnonzero(~novelty.is_unlike(gate, summaries(Rows([pixels]))))
        return self._under_own_label(queries.take(typical).showing(pixels[typical]))

    def prepare(self, data: Dataset, split: Split, members: Queries) -> Screen:
        others = np.concatenate([split.population, split.spare, split.non_members[::-1]])
        half = (len(split.population) + len(split.spare) + len(split.non_members)) // 2
        learned = data.images.take(others[: min(_LEARNED, half)])
        tested = Queries.of(data, others[len(learned) :][::-1][:_ALTERED])
        alterations = np.concatenate([summaries(learned, name) for name in novelty.ALTERATIONS])
        seed = seed_from(split.seed, "novelty")
        gate = novelty.fit(seed, summaries(learned), alterations, summaries(tested.images.rows))

        searched = Queries.of(data, others[::-1][:_SEARCHED])
        own = self._under_own_label(searched)
        wrong = own.take(np.flatnonzero(own.labels != searched.labels)[:_RELABELLED])
        sets = {RELABELLED: wrong} if len(wrong) else {}
        sets |= {name: self._altered(gate, name, tested) for name in novelty.ALTERATIONS}
        sets["members"] = members.first(_MEMBERS)
        evidence = np.array(self.examine(gate, list(sets.values()), "claims that could be chosen"))
        ends = np.cumsum([len(queries) for queries in sets.values()])[:-1]
        found = {}
        for name, part in zip(sets, np.split(evidence, ends, axis=1), strict=True):
            unlike = len(tested) - part.shape[1] if name in novelty.ALTERATIONS else 0
            found[name] = Evidence(*np.pad(part, ((0, 0), (0, unlike)), constant_values=-np.inf))
        return Screen(gate, found.pop("members"), found)
