"""The records that are put to the models."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.split import Index, Split
from amm_jax.digest import digest
from amm_jax.forgery.forger import Side

_DEFAULT_SCORED = 2000


@dataclasses.dataclass(frozen=True)
class Images:
    """Pixels that are read when they are sliced, and the digest that stands for them in keys."""

    rows: Rows
    digest: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice) -> UInt8[np.ndarray, "k h w c"]:
        return self.rows[chosen]


@dataclasses.dataclass(frozen=True)
class Queries:
    images: Images
    labels: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " n"]  # the records of the data set that they are, or were made from

    @classmethod
    def of(cls, data: Dataset, rows: Index) -> "Queries":
        return cls(Images(data.images.take(rows), data.digest(rows)), data.labels[rows], rows)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Index) -> "Queries":
        images = Images(self.images.rows.take(chosen), digest(self.images.digest, chosen))
        return Queries(images, self.labels[chosen], self.rows[chosen])

    def first(self, count: int) -> "Queries":
        return self.take(np.arange(min(count, len(self))))

    def showing(self, pixels: UInt8[np.ndarray, "n h w c"]) -> "Queries":
        """The same records with other pixels."""
        images = Images(Rows([pixels]), digest(pixels, self.labels))
        return Queries(images, self.labels, self.rows)


class Sample(NamedTuple):
    """The scored records lie in the data's order. Only the two indices say who is a member."""

    records: Queries
    population: Queries
    members: Index  # places in `records`, in random order
    non_members: Index

    @classmethod
    def of(cls, data: Dataset, split: Split, limit: int | None) -> "Sample":
        count = limit or (_DEFAULT_SCORED if data.is_member is None else None)
        sides = (split.scorable_members[:count], split.non_members[:count])
        rows = np.sort(np.concatenate(sides))
        places = (np.searchsorted(rows, side) for side in sides)
        return cls(Queries.of(data, rows), Queries.of(data, split.population), *places)

    def side(self, side: Side) -> Queries:
        return self.records.take(self.members if side == "members" else self.non_members)

    @property
    def is_member(self) -> Bool[np.ndarray, " n"]:
        return np.isin(np.arange(len(self.records)), self.members)

    @property
    def order(self) -> Index:
        """Members first, as the files list them."""
        return np.concatenate([self.members, self.non_members])
