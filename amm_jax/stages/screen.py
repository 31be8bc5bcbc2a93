"""Prepares `verify` for claimants who choose the image, its label and their budget.

The audit's non-members show what random false claims look like. Here the target also meets records
that it gets wrong, altered ones, and ones forged up to a budget that people can see, all under its
own label: the claims that flatter it most.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from amm_jax import measurements
from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.split import Split
from amm_jax.defence import classifier, noise, novelty, robust
from amm_jax.defence.classifier import Classifier
from amm_jax.digest import seed_from
from amm_jax.forgery import aware
from amm_jax.scores import attacks
from amm_jax.scores import robust as robust_scores
from amm_jax.stages.forge import Attempt, Forged, Forging
from amm_jax.stages.measure import ask, measure
from amm_jax.stages.queries import Queries

RELABELLED, STRONGEST = "relabelled", "strongest"
_SEARCHED, _RELABELLED, _ALTERED, _LEARNED = 12_000, 1500, 1000, 2000
_MEMBERS, _TAUGHT = 2000, 256
_CHUNK = 50


class Evidence(NamedTuple):
    """Of each claim."""

    robust: Float[np.ndarray, " n"]
    imprint: Float[np.ndarray, " n"]
    strength: Float[np.ndarray, " n"]
    target: Float[np.ndarray, " n"]  # its margin, as the robust score reads it
    reference: Float[np.ndarray, " n"]  # the OUT shadows'
    purity: Float[np.ndarray, " n"]  # the log odds that no noise was added
    unlike: Bool[np.ndarray, " n"]  # the audited data
    label: Int[np.ndarray, " n"]
    style: Int[np.ndarray, " n"]  # the cluster of its thumbnail

    def take(self, rows: np.ndarray) -> "Evidence":
        return Evidence._make(column[rows] for column in self)


class Gates(NamedTuple):
    """What judges an image by its pixels alone."""

    novelty: novelty.Novelty
    noise: Classifier


class Screen(NamedTuple):
    gates: Gates
    members: Evidence
    honest: Evidence  # non-members
    chosen: dict[str, Evidence]  # false claims of each kind
    forged: dict[str, Evidence]  # by budget; and at the audit's, `RELABELLED` and `STRONGEST`


Change = Callable[[novelty.Pixels, int], novelty.Pixels]  # of images, with a seed


def _chunks(images: Rows, change: Change | None = None) -> Iterator[novelty.Pixels]:
    for start in range(0, len(images), _CHUNK):
        chunk = images[start : start + _CHUNK]
        yield change(chunk, start) if change else chunk


def summaries(images: Rows, change: Change | None = None) -> np.ndarray:
    return np.concatenate([novelty.summary(chunk) for chunk in _chunks(images, change)])


def _noise_features(images: Rows, change: Change | None = None) -> np.ndarray:
    return np.concatenate([noise.features(chunk) for chunk in _chunks(images, change)])


def _gates(seed: int, learned: Rows, forged: Sequence[Rows], tested: Rows) -> Gates:
    altered = np.concatenate([summaries(learned, one) for one in novelty.ALTERATIONS.values()])
    noisy = [_noise_features(learned, noise.noisy), *map(_noise_features, forged)]
    return Gates(
        novelty.fit(seed, summaries(learned), altered, summaries(tested)),
        noise.fit(seed, _noise_features(learned), noisy),
    )


@dataclasses.dataclass(frozen=True)
class Examiner:
    forging: Forging
    parameters: robust.Parameters

    def examine(self, gates: Gates, sets: Sequence[Queries], what: str) -> list[Evidence]:
        forging, parameters = self.forging, self.parameters
        assert forging.probing is not None
        references = forging.config.defence.references
        needs = robust_scores.needs(forging.probing, references, parameters.dead_zone)
        each = measure(forging.runner, forging.models, needs, sets, what)
        measured = measurements.concatenate(each)
        answers = robust_scores.answers(measured)
        images = [queries.images.rows for queries in sets]
        looks = np.concatenate(list(map(summaries, images)))
        noises = np.concatenate(list(map(_noise_features, images)))
        score, imprint = jax.device_get(robust.scores(parameters, answers))
        target, reference = robust.margins(parameters, answers)
        whole = Evidence(
            robust=score,
            imprint=imprint,
            strength=robust_scores.strength(parameters, measured),
            target=target,
            reference=reference,
            purity=classifier.all_log_odds(gates.noise, noises),
            unlike=novelty.is_unlike(gates.novelty, looks),
            label=measured.labels,
            style=novelty.styles(gates.novelty, looks),
        )
        ends = np.cumsum([len(queries) for queries in sets])[:-1]
        return [whole.take(rows) for rows in np.split(np.arange(measured.size), ends)]

    def under_own_label(self, queries: Queries) -> Queries:
        target = self.forging.models.target
        answers = ask(self.forging.runner, attacks.queries(1, False, 0), target, queries)
        return dataclasses.replace(queries, labels=answers["predicted"][:, 0])

    def _altered(self, gates: Gates, change: Change, queries: Queries) -> Queries:
        """Only those that pass for typical need the models, and one at least is kept."""
        pixels = np.concatenate(list(_chunks(queries.images.rows, change)))
        unlike = novelty.is_unlike(gates.novelty, summaries(Rows([pixels])))
        kept = np.flatnonzero(~unlike | (np.arange(len(pixels)) == 0))
        return self.under_own_label(queries.take(kept).showing(pixels[kept]))

    @property
    def budgets(self) -> list[float]:
        """The audit's, and larger ones up to what people can see."""
        settings = self.forging.config.forge
        epsilon = max(settings.epsilon)
        numbers = math.prod(self.forging.runner.input_shape)
        visible = noise.VISIBLE / 255 * numbers ** (1 / float(settings.norm))
        return [epsilon, *(one for one in (visible / 2, visible) if one > 1.01 * epsilon)]

    def _forged(self, originals: Queries, budget: float) -> Queries:
        attempt = Attempt(aware.aimed(robust_scores.ROBUST, self.parameters), budget, originals)
        return self.forging.forge(attempt, self.forging.config.forge.steps // 2)

    def _strongest(self, forgeries: Sequence[Forged]) -> Queries:
        """Of each record, the forgery that sets the target furthest above the shadows."""
        answers = [robust_scores.answers(forged.measured) for forged in forgeries]
        gaps = [np.subtract(*robust.margins(self.parameters, one)) for one in answers]
        best = np.argmax(gaps, 0)
        pixels = forgeries[0].queries.images[:].copy()
        for i, forged in enumerate(forgeries):
            pixels[best == i] = forged.queries.images[:][best == i]
        return forgeries[0].queries.showing(pixels)

    def prepare(
        self, data: Dataset, split: Split, members: Queries, forgeries: Sequence[Forged] = ()
    ) -> Screen:
        others = np.concatenate([split.population, split.spare, split.non_members[::-1]])
        learned = Queries.of(data, others[: min(_LEARNED, len(others) // 2)])
        unlearned = Queries.of(data, others[len(learned) :][::-1][:_MEMBERS])
        honest = self.under_own_label(unlearned)
        tested = honest.first(_ALTERED)
        taught = [self._forged(learned.first(_TAUGHT), one) for one in self.budgets[1:][-1:]]
        gates = _gates(
            seed_from(split.seed, "novelty"),
            learned.images.rows,
            [queries.images.rows for queries in taught],
            tested.images.rows,
        )

        searched = Queries.of(data, others[::-1][:_SEARCHED])
        own = self.under_own_label(searched)
        wrong = own.take(np.flatnonzero(own.labels != searched.labels)[:_RELABELLED])
        altered = {
            name: self._altered(gates, change, tested)
            for name, change in novelty.ALTERATIONS.items()
        }
        chosen = ({RELABELLED: wrong} if len(wrong) else {}) | altered
        originals = honest.first(self.forging.config.forge.records)
        forged = {f"{budget:.4f}": self._forged(originals, budget) for budget in self.budgets}
        within_budget = [next(iter(forged))]
        if len(wrong):
            forged[RELABELLED] = self._forged(wrong.first(len(originals)), self.budgets[0])
            within_budget.append(RELABELLED)
        if rivals := [one for one in forgeries if one.condition.side == "non_members"]:
            forged[STRONGEST] = self._strongest(rivals)
            within_budget.append(STRONGEST)
        sets = [members.first(_MEMBERS), honest, *chosen.values(), *forged.values()]
        found = iter(self.examine(gates, sets, "claims that could be chosen"))
        screen = Screen(
            gates,
            next(found),
            next(found),
            {name: next(found) for name in chosen},
            {budget: next(found) for budget in forged},
        )
        for name in altered:
            screen.chosen[name] = _with_unlike(screen.chosen[name], len(tested))
        for name in within_budget:  # there, a forger is taken to hide its noise
            pure = np.full_like(screen.forged[name].purity, np.inf)
            screen.forged[name] = screen.forged[name]._replace(purity=pure)
        return screen


def _with_unlike(evidence: Evidence, count: int) -> Evidence:
    """Filled up to `count` with claims that are unlike the audited data."""
    rows = np.arange(count)
    filled = evidence.take(rows % len(evidence.robust))
    return filled._replace(unlike=filled.unlike | (rows >= len(evidence.robust)))
