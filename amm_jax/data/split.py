"""Who trains on what. Every set here is a function of the seed and the data alone."""

import dataclasses

import numpy as np
from jaxtyping import Int

from amm_jax.data.dataset import Dataset
from amm_jax.digest import seed_from
from amm_jax.errors import InputError

Index = Int[np.ndarray, " _"]
_DEFAULT_POPULATION = 2000
_MIN_SIDE = 4
_SIZE_TOLERANCE = 0.1  # by which a shadow's training set may differ, so that all records are scored


@dataclasses.dataclass(frozen=True)
class Split:
    """Disjoint rows of a data set, each in random order, so that a prefix is a random sample."""

    seed: int
    members: Index
    non_members: Index
    population: Index  # reference records that no model trains on
    spare: Index
    repeats: Index  # set aside: their pixels are those of another record
    notes: tuple[str, ...] = ()
    surplus: int = 0  # the last so many members are in every shadow, and so cannot be scored
    canaries: Index = dataclasses.field(default_factory=lambda: np.zeros(0, int))

    def _rng(self, *purpose: object) -> np.random.Generator:
        return np.random.default_rng(seed_from(self.seed, *purpose))

    @property
    def scorable_members(self) -> Index:
        return self.members[: len(self.members) - self.surplus]

    @property
    def pool(self) -> Index:
        return np.sort(np.concatenate([self.scorable_members, self.non_members]))

    def shadow(self, k: int) -> Index:
        """Shadows 2j and 2j + 1 share the pool between them, so each record is IN for half."""
        half = np.array_split(self._rng("pair", k // 2).permutation(self.pool), 2)[k % 2]
        return np.concatenate([half, self.members[len(self.scorable_members) :]])

    def expected_size(self, rows: Index) -> int:
        """Of a training set of `rows` and canaries. It does not depend on the coins."""
        return len(rows) + len(self.canaries) // 2

    def planted(self, *model: object) -> Index:
        """The canaries that a model trains on: each by a fair coin of its own."""
        return self.canaries[self._rng("coins", *model).random(len(self.canaries)) < 0.5]

    def planted_in_shadow(self, k: int) -> Index:
        """Shadows 2j and 2j + 1 share the canaries too."""
        first = self.planted("pair", k // 2)
        return np.setdiff1d(self.canaries, first) if k % 2 else first

    def forger_shadow(self, k: int, never_forged: Index) -> Index:
        """A forger's own training set, of the target's size: spare records first."""
        rng = self._rng("forger", k)
        rows = np.concatenate([rng.permutation(self.spare), rng.permutation(never_forged)])
        return rows[: len(self.members)]


def _repeats(data: Dataset) -> np.ndarray:
    """Where a record has the pixels of another that counts. A copy of a member is a member."""
    order = (
        np.arange(len(data))
        if data.is_member is None
        else np.argsort(~data.is_member, kind="stable")
    )
    repeated = np.ones(len(data), bool)
    repeated[order[np.unique(data.fingerprints[order], return_index=True)[1]]] = False
    return repeated


def _balanced(split: Split) -> Split:
    """With equal sides in the pool, so that a shadow has as many records as the target had."""
    members = len(split.members)
    excess = len(split.non_members) - members
    if abs(excess) <= 2 * _SIZE_TOLERANCE * members + 1:
        return split
    reason = "so that each shadow trains on as many records as the target did"
    if excess < 0:
        note = f"{-excess} members are in every shadow and are not scored, {reason}."
        note += " More non-members would let them be scored."
        return dataclasses.replace(split, surplus=-excess, notes=(*split.notes, note))
    kept, spare = np.split(split.non_members, [members])
    note = f"{excess} non-members are spare and are not scored, {reason}."
    return dataclasses.replace(split, non_members=kept, spare=spare, notes=(*split.notes, note))


def make_split(
    data: Dataset,
    seed: int,
    train_size: int | None,
    population: int | None,
    with_shadows: bool = False,
    canaries: int = 0,
) -> Split:
    """Given membership is kept. The population and canaries then come out of the non-members."""
    repeated = _repeats(data)
    rows = np.random.default_rng(seed_from(seed, "split")).permutation(np.flatnonzero(~repeated))
    outside = rows if data.is_member is None else rows[~data.is_member[rows]]
    if population is None:
        population = min(_DEFAULT_POPULATION, len(outside) // 5)
    reference, rest = (
        outside[len(outside) - population :],
        outside[: max(0, len(outside) - population)],
    )
    rest, set_aside = np.split(rest, [max(0, len(rest) - canaries)])
    if canaries and len(rest) < max(2 * (train_size or 0), _MIN_SIDE):
        raise InputError(
            f"privacy.canaries = {canaries} needs as many records that serve for nothing else, "
            f"and there are {max(0, len(rest) + len(set_aside) - 2 * (train_size or 0))}. Lower "
            "it, data.population or data.train_size."
        )
    if data.is_member is None:
        size = len(rest) // 2 if train_size is None else train_size
        if 2 * size + population > len(rows):
            raise InputError(
                f"The split needs {2 * size + population} records (data.train_size = {size}, as "
                "many non-members, and "
                f"data.population = {population}), and the data has {len(rows)} distinct ones. "
                "Lower either."
            )
        members, non_members, spare = np.split(rest, [size, 2 * size])
    else:
        members = rows[data.is_member[rows]]
        if train_size is not None:
            raise InputError(
                "The data says who is a member, so data.train_size has no meaning. Remove it."
            )
        non_members, spare = rest, rest[:0]
    if min(len(members), len(non_members)) < _MIN_SIDE:
        raise InputError(
            f"That leaves {len(members)} members and {len(non_members)} non-members, after "
            f"{repeated.sum()} repeated images and a "
            f"population of {population}. An audit needs {_MIN_SIDE} of each at the very least: "
            "add records, or lower data.population."
        )
    notes: tuple[str, ...] = ()
    if data.is_member is not None and population:
        notes = (f"{population} of the non-members serve as the population and are not scored.",)
    repeats = np.flatnonzero(repeated)
    split = Split(seed, members, non_members, reference, spare, repeats, notes, canaries=set_aside)
    return _balanced(split) if with_shadows else split


def with_canaries_mislabelled(data: Dataset, split: Split) -> Dataset:
    """Each gets one of the other labels in the data, whether or not any model trains on it."""
    if not len(split.canaries):
        return data
    present = np.unique(data.labels)
    if len(present) < 2:
        raise InputError("privacy.canaries are mislabelled records, so they need two classes.")
    rng = np.random.default_rng(seed_from(split.seed, "wrong labels"))
    moves = rng.integers(1, len(present), len(split.canaries))
    labels = data.labels.copy()
    places = np.searchsorted(present, labels[split.canaries])
    labels[split.canaries] = present[(places + moves) % len(present)]
    return dataclasses.replace(data, labels=labels)
