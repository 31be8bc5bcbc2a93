"""Shadows are trained as the target was, whatever the sizes of the two sides."""

import numpy as np
import pytest

from amm_jax.data.dataset import Dataset, Rows
from amm_jax.data.split import make_split


def split_of(rng, members, non_members, with_shadows=True):
    count = members + non_members
    images = Rows([rng.integers(0, 256, (count, 4, 4, 1), np.uint8)])
    ids = np.arange(count).astype(str)
    data = Dataset(images, np.arange(count) % 2, ids, np.arange(count) < members)
    return make_split(data, 0, None, None, with_shadows)


@pytest.mark.parametrize(
    ("members", "non_members", "size", "scored"),
    [(100, 500, 100, (100, 100)), (500, 100, 500, (80, 80)), (200, 200, 180, (200, 160))],
)
def test_shadows_have_the_target_s_size_and_every_scored_record_is_in_half(
    rng, members, non_members, size, scored
):
    split = split_of(rng, members, non_members)
    shadows = [split.shadow(k) for k in range(4)]
    assert {len(set(rows)) for rows in shadows} == {size}
    assert (len(split.scorable_members), len(split.non_members)) == scored
    assert set(np.bincount(np.concatenate(shadows))[split.pool]) == {2}
    assert not np.isin(split.population, shadows).any()
    own = split.forger_shadow(0, split.members)
    assert len(set(own)) == members and not np.isin(own, split.non_members).any()


def test_without_shadows_every_record_is_scored(rng):
    split = split_of(rng, 500, 100, with_shadows=False)
    assert (len(split.scorable_members), len(split.non_members)) == (500, 80)
