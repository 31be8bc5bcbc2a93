"""Signals files and folders, read as a user would give them."""

import numpy as np
import pytest
from scipy.special import expit, log_expit, log_softmax, logsumexp, softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from amm_jax import InputError, attacks
from amm_jax.data.signal_files import read_signals

VALUES = ("target", "shadows", "population_target", "population_shadows")
FROM_MARGINS = {
    "losses": lambda margins: -log_expit(margins),
    "probabilities": expit,
    "log_probabilities": log_expit,
}
FROM_LOGITS = {
    "logits": lambda logits: logits,
    "probabilities": lambda logits: softmax(logits, -1),
    "log_probabilities": lambda logits: log_softmax(logits, -1),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(arrays, **options):
        np.savez(tmp_path / "signals.npz", **{k: v for k, v in arrays.items() if v is not None})
        return read_signals(tmp_path / "signals.npz", **options)

    return save_and_read


def pairs(rng, models, records):
    halves = rng.random((-(-models // 2), records)) < 0.5
    return np.stack([halves, ~halves], 1).reshape(-1, records)[:models]


def lira_draw(rng, models, records):
    return rng.random((models, records)).argsort(0) < models // 2


def margins_of(rng, seen, leak=1.5, centre=2.0, spread=2.0, views=()):
    mean = rng.normal(centre, spread, seen.shape[1]) + leak * seen
    noise = rng.normal(0, spread / 2, (*seen.shape, *views))
    return mean.reshape(*seen.shape, *[1] * len(views)) + noise


def as_file(values, seen):
    return {"target": values[0], "shadows": values[1:], "in_mask": seen[1:], "is_member": seen[0]}


def simulate(rng, records=400, shadows=8, **options):
    seen = np.vstack([rng.random(records) < 0.5, pairs(rng, shadows, records)])
    population = margins_of(rng, np.zeros((shadows + 1, 50), bool), **options)
    return as_file(margins_of(rng, seen, **options), seen) | {
        "population_target": population[0],
        "population_shadows": population[1:],
    }


def mapped(arrays, change):
    return arrays | {name: change(arrays[name]) for name in VALUES}


def per_class(rng, views=(), bump=3.0, offset=0.0):
    arrays = simulate(rng)
    seen = {
        "": np.vstack([arrays["is_member"], arrays["in_mask"]]),
        "population_": np.zeros((9, 50)),
    }
    for prefix, trained in seen.items():
        labels = rng.integers(0, 10, trained.shape[1])
        logits = np.eye(10)[labels] * (bump + trained[..., None])
        logits = logits + rng.normal(0, offset, (len(labels), 1))
        logits = logits[:, :, None] if views else logits
        logits = logits + rng.normal(size=(*trained.shape, *views, 10))
        arrays[f"{prefix}target"] = logits[0]
        arrays[f"{prefix}shadows"] = logits[1:]
        arrays[f"{prefix}labels"] = labels
    return arrays


def assert_unchanged(found, arrays):
    for name in (*VALUES, "in_mask"):
        if name in arrays:
            np.testing.assert_allclose(getattr(found.signals, name), arrays[name], 1e-6, 1e-6)


def auc(found, attack=attacks.lira_online):
    return roc_auc_score(found.is_member, attack(found.signals))


@pytest.mark.parametrize("views", [(), (3,)])
@pytest.mark.parametrize("kind", FROM_MARGINS)
def test_each_kind_gives_the_margins(read, rng, kind, views):
    arrays = simulate(rng, views=views)
    given = mapped(arrays, FROM_MARGINS[kind])
    assert_unchanged(read(given, kind=kind), arrays)
    assert_unchanged(read(given | {"kind": kind}), arrays)
    with pytest.raises(InputError, match=f"--kind {kind}"):
        read(given)


@pytest.mark.parametrize("kind", FROM_MARGINS)
@pytest.mark.parametrize("left_out", [("is_member",), ("is_member", "shadows", "in_mask")])
def test_other_kinds_are_noticed_without_a_leak_or_the_truth(read, rng, kind, left_out):
    arrays = mapped(simulate(rng, leak=0), FROM_MARGINS[kind])
    with pytest.raises(InputError, match=f"--kind {kind}"):
        read(arrays | dict.fromkeys((*left_out, *VALUES[2:])))


def test_tiny_losses_keep_their_precision(read):
    margins = np.array([-80, -1, 0, 20, 60], float)
    losses = (-log_expit(margins)).astype(np.float32)
    found = read({"target": losses}, kind="losses")
    np.testing.assert_allclose(found.signals.target, margins, atol=1e-5)
    assert found.notes == ()


@pytest.mark.parametrize("views", [(), (2,)])
@pytest.mark.parametrize("kind", FROM_LOGITS)
def test_values_for_each_class_give_the_margins(read, rng, kind, views):
    arrays = per_class(rng, views)
    given = mapped(arrays, FROM_LOGITS[kind])
    found = read(given, kind=kind).signals
    for prefix in ("", "population_"):
        for i, label in enumerate(arrays[f"{prefix}labels"][:20]):
            logits = arrays[f"{prefix}shadows"][:, i]
            expected = logits[..., label] - logsumexp(np.delete(logits, label, -1), -1)
            np.testing.assert_allclose(getattr(found, f"{prefix}shadows")[:, i], expected, 1e-5)
    with pytest.raises(InputError, match=f"--kind {kind}"):
        read(given)
    with pytest.raises(InputError, match="no population_labels"):
        read(given | {"population_labels": None}, kind=kind)
    with pytest.raises(InputError, match="from 0 to 9"):
        read(given | {"labels": given["labels"] + 1}, kind=kind)


@pytest.mark.parametrize(("bump", "offset"), [(3, 0), (1, 0), (6, 10)])
def test_logits_are_noticed_without_labels(read, rng, bump, offset):
    with pytest.raises(InputError, match="--kind logits"):
        read(per_class(rng, bump=bump, offset=offset) | {"labels": None})


@pytest.mark.parametrize("views", [2, 10])
def test_as_many_views_as_classes_are_views(read, rng, views):
    arrays = simulate(rng, views=(views,)) | {"labels": rng.integers(0, views, 400)}
    assert_unchanged(read(arrays), arrays)


@pytest.mark.parametrize(("centre", "leak"), [(9, 0), (3.5, 0.5), (-5, 0), (-4, 0.5)])
def test_margins_of_one_sign_are_margins(read, rng, centre, leak):
    arrays = simulate(rng, centre=centre, spread=0.5, leak=leak)
    assert np.ptp(np.sign(arrays["shadows"])) == 0
    assert_unchanged(read(arrays), arrays)


def test_doubtful_margins_are_read_when_named(read, rng):
    arrays = mapped(simulate(rng), expit)
    assert_unchanged(read(arrays, kind="margins"), arrays)


@pytest.mark.parametrize("kind", ["margins", *FROM_MARGINS])
def test_saturated_values_tie_beyond_the_others(read, rng, kind):
    arrays = simulate(rng, records=2000, centre=12, spread=3, leak=3)
    exact = auc(read(arrays, kind="margins"))
    saturated = mapped(arrays, lambda margins: np.where(margins > 17, np.inf, margins))
    saturated["target"][0] = -np.inf
    found = read(mapped(saturated, FROM_MARGINS.get(kind, np.asarray)), kind=kind)
    target = found.signals.target
    assert set(target[saturated["target"] == np.inf]) == {17}
    assert target[0] == target.min() > -5
    assert "saturated" in found.notes[0]
    assert auc(found) == pytest.approx(exact, abs=0.04)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"kind": "losses"}, r"losses lie in \[0, inf\]"),
        ({}, {"kind": "probabilities"}, r"lie in \[0, 1\]"),
        ({}, {"kind": "log_probabilities"}, r"lie in \[-inf, 0\]"),
        ({}, {"kind": "logits"}, "last axis of classes"),
        ({}, {"target": "3"}, "no folder of models"),
        ({"kind": "scores"}, {}, "'scores' is no kind"),
        ({"kind": "margins"}, {"kind": "losses"}, "says that it holds margins"),
        ({"target": 1.0}, {}, "one number"),
        ({"target": np.full(400, np.nan)}, {}, r"target\[0\] is nan"),
        ({"shadows": np.zeros((400, 8))}, {}, "transposed"),
        ({"in_mask": None}, {}, "lacks in_mask"),
        ({"population_shadows": None}, {}, "together"),
        ({"member": np.ones(400)}, {}, "both stand for is_member"),
        ({"ids": np.array([{}] * 400)}, {}, "no Python objects"),
        ({"references": np.zeros((2, 400))}, {}, "lacks reference_in_mask"),
        (
            {"references": np.zeros((2, 400, 3)), "reference_in_mask": np.zeros((2, 400))},
            {},
            r"references has shape \(2, 400, 3\) and should have \(2, 400\)",
        ),
        (
            {"references": np.zeros((2, 400)), "reference_in_mask": np.zeros((3, 400))},
            {},
            "reference_in_mask has shape",
        ),
    ],
)
def test_bad_files(read, rng, change, options, message):
    with pytest.raises(InputError, match=message):
        read(simulate(rng) | change, **options)


@pytest.mark.parametrize("views", [(), (2,)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"in_mask": ~a["in_mask"]}, "in_mask looks inverted"),
        (lambda a: {"in_mask": ~a["in_mask"], "is_member": None}, "in_mask looks inverted"),
        (lambda a: {"is_member": ~a["is_member"]}, "is_member looks swapped"),
        (lambda a: mapped(a, np.negative), "values are negated"),
        (lambda a: mapped(a, np.negative) | {"is_member": None}, "values are negated"),
        (lambda a: {"target": -a["target"]}, "one of the two is negated"),
        (lambda a: mapped(a, FROM_MARGINS["losses"]) | {"kind": "margins"}, "--kind losses"),
    ],
)
def test_signals_that_point_the_wrong_way(read, rng, change, message, views):
    arrays = simulate(rng, records=300, leak=1, views=views)
    with pytest.raises(InputError, match=message):
        read(arrays | change(arrays))


def test_an_inverted_mask_of_whole_rows(read, rng):
    seen = np.vstack([rng.random(300) < 0.5, np.repeat(np.arange(8)[:, None] < 4, 300, 1)])
    arrays = as_file(margins_of(rng, seen), seen)
    assert_unchanged(read(arrays), arrays)
    with pytest.raises(InputError, match="in_mask looks inverted"):
        read(arrays | {"in_mask": ~seen[1:]})


@pytest.mark.parametrize("scale", [0.5, 1, 2])
@pytest.mark.parametrize("shift", [-2, 2])
def test_members_that_are_harder_or_easier_records_are_not_swapped(read, rng, scale, shift):
    arrays = simulate(rng, records=3000, leak=0)
    arrays["target"] = scale * (arrays["target"] + shift * arrays["is_member"])
    arrays["shadows"] += shift * arrays["is_member"]
    assert_unchanged(read(arrays), arrays)


def test_files_without_a_leak_are_seldom_refused(read, rng):
    refused = 0
    for records in rng.choice([20, 60, 200], 600):
        try:
            read(simulate(rng, records, shadows=rng.choice([2, 5, 8]), leak=0))
        except InputError:
            refused += 1
    assert refused <= 3


@pytest.mark.parametrize(
    ("models", "finished", "kept"), [(4, 4, 1), (16, 16, 7), (16, 15, 6), (16, 12, 3)]
)
def test_the_mask_of_a_lira_draw_tells_nothing(read, rng, models, finished, kept):
    seen = lira_draw(rng, models, 12_000)[:finished]
    arrays = as_file(margins_of(rng, seen, leak=0), seen)
    found = read(arrays)
    _, shadows, in_mask, _, _ = found.signals
    assert set(in_mask.sum(0)) == set((~in_mask).sum(0)) == {kept}
    if kept > 1:
        assert auc(found) == pytest.approx(0.5, abs=0.02)
    features = np.vstack([in_mask, shadows - shadows.mean(0)]).T
    learner = HistGradientBoostingClassifier(max_iter=10).fit(features[::2], seen[0, ::2])
    learned = roc_auc_score(seen[0, 1::2], learner.decision_function(features[1::2]))
    assert learned == pytest.approx(0.5, abs=0.025)
    assert_unchanged(read(arrays | {"is_member": None}), found.signals._asdict())


def test_balancing_keeps_each_value_with_its_side_and_the_leak(read, rng):
    seen = lira_draw(rng, 16, 2000)
    population = rng.normal(size=(16, 50, 2))
    arrays = as_file(margins_of(rng, seen, views=(2,)), seen)
    found = read(
        arrays | {"population_target": population[0], "population_shadows": population[1:]}
    )
    _, shadows, in_mask, _, population_shadows = found.signals
    for i in range(50):
        given = set(zip(arrays["shadows"][:, i, 1].astype("f"), seen[1:, i], strict=True))
        assert len(given & set(zip(shadows[:, i, 1], in_mask[:, i], strict=True))) == 14
        assert len(set(population[1:, i, 0].astype("f")) & set(population_shadows[:, i, 0])) == 14
    assert population_shadows.shape == (14, 50, 2)
    whole = found.signals._replace(shadows=arrays["shadows"], in_mask=seen[1:])
    assert auc(found) > auc(found._replace(signals=whole)) - 0.01 > 0.85


def coins(rng, models, records, fewest_in=0):
    mask = rng.random((models, 3 * records)) < 0.5
    return mask[:, ~mask.all(0) & (mask.sum(0) >= fewest_in)][:, :records]


@pytest.mark.parametrize("records", [100, 20_000])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: pairs(rng, 4, n),
        lambda rng, n: pairs(rng, 3, n),
        lambda rng, n: np.vstack([pairs(rng, 4, n), rng.random((2, n)) < 0.3]),
        lambda rng, n: lira_draw(rng, 8, n),
        lambda rng, n: np.vstack([lira_draw(rng, 8, n), pairs(rng, 1, n)]),
        lambda rng, n: coins(rng, 3, n),
        lambda rng, n: coins(rng, 4, n, fewest_in=1),
        lambda rng, n: coins(rng, 16, n),
    ],
)
def test_harmless_masks_stay(read, rng, draw, records):
    seen = np.vstack([rng.random(records) < 0.5, draw(rng, records)])
    arrays = as_file(margins_of(rng, seen), seen)
    found = read(arrays)
    assert_unchanged(found, arrays)
    assert found.notes == ()


def test_masks_that_follow_membership_otherwise_are_refused(read, rng):
    arrays = simulate(rng, records=1000)
    is_member = arrays["is_member"]
    more_for_members = rng.random((16, 1000)) < 0.2 + 0.1 * is_member
    with pytest.raises(InputError, match="number of a record's IN shadows"):
        seen = np.vstack([is_member, more_for_members])
        read(as_file(margins_of(rng, seen), seen))
    nearly_the_target = is_member ^ (rng.random(1000) < 0.2)
    arrays["in_mask"][2:4] = nearly_the_target, ~nearly_the_target
    with pytest.raises(InputError, match="shadow 2 trained on"):
        read(arrays)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def write_lira(root, rng, file, models=16):
    seen = lira_draw(rng, models, 400)
    values = margins_of(rng, seen, views=(2,))
    for k in range(models):
        save(root / f"{k}/keep.npy", seen[k])
        save(root / f"{k}/{file}", values[k])
    return values, seen


def test_a_folder_of_lira_pytorch(tmp_path, rng):
    values, seen = write_lira(tmp_path, rng, "scores.npy")
    found = read_signals(tmp_path, "10")
    assert_unchanged(found, {"target": values[10]})
    np.testing.assert_array_equal(found.is_member, seen[10])
    assert found.signals.shadows.shape == (14, 400, 2)
    assert auc(found) > 0.85


def test_unfinished_experiments_are_skipped(tmp_path, rng):
    values, _ = write_lira(tmp_path, rng, "scores/0000000100.npy")
    (tmp_path / "0/scores/0000000100.npy").unlink()
    (tmp_path / "12/scores/0000000100.npy").rename(tmp_path / "12/scores/0000000020.npy")
    save(tmp_path / "1/scores/0000000200.npy", 0 * values[1])
    found = read_signals(tmp_path)
    assert_unchanged(found, {"target": values[1]})
    assert set(found.signals.in_mask.sum(0)) == {5}
    assert found.notes[1].endswith("epoch: 0, 12.")
    with pytest.raises(InputError, match="no finished experiment 12"):
        read_signals(tmp_path, "12")


def test_records_of_a_folder_without_an_out_shadow_are_left_out(tmp_path, rng):
    values, seen = write_lira(tmp_path, rng, "scores.npy")
    for k in range(5, 16):
        (tmp_path / f"{k}/scores.npy").unlink()
    found = read_signals(tmp_path)
    usable = np.flatnonzero(~seen[1:5].all(0))
    np.testing.assert_array_equal(found.ids, usable.astype(str))
    assert_unchanged(found, {"target": values[0, usable], "in_mask": np.zeros((1, len(usable)))})
    assert f"{400 - len(usable)} record(s) have no OUT shadow" in found.notes[1]


def test_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="0 finished experiment"):
        read_signals(tmp_path)


def test_a_folder_of_privacy_meter(tmp_path, rng):
    seen = pairs(rng, 6, 400)
    values = margins_of(rng, seen)
    population = margins_of(rng, np.zeros((6, 50), bool))
    save(tmp_path / "signals/rmia_signals.npy", expit(values).T)
    save(tmp_path / "signals/rmia_signals_pop.npy", expit(population).T)
    save(tmp_path / "models/memberships.npy", seen)
    found = read_signals(tmp_path, "3")
    others = [0, 1, 4, 5]
    expected = (values[3], values[others], population[3], population[others])
    assert_unchanged(found, dict(zip(VALUES, expected, strict=True)) | {"in_mask": seen[others]})
    np.testing.assert_array_equal(found.is_member, seen[3])
    with pytest.raises(InputError, match="a number from 0 to 5"):
        read_signals(tmp_path, "6")
    save(tmp_path / "signals/rmia_signals.npy", expit(values).T[:100])
    with pytest.raises(InputError, match="data_size"):
        read_signals(tmp_path)


def test_other_keys_are_read_or_named(read, rng):
    arrays = simulate(rng)
    found = read(arrays | {"is_member": None, "member": arrays["is_member"], "epoch": 3})
    np.testing.assert_array_equal(found.is_member, arrays["is_member"])
    assert found.notes == ("member is read as is_member.", "Not read from signals.npz: epoch.")
    assert found.references is None and found.reference_in_mask is None


@pytest.mark.parametrize("views", [(), (3,)])
@pytest.mark.parametrize("with_empty_arrays", [True, False])
def test_an_audits_file_without_shadows(read, rng, views, with_empty_arrays):
    arrays = simulate(rng, shadows=0, views=views) | {
        "kind": "margins",
        "labels": np.array(["cat", "dog"] * 200),
        "ids": np.array([f"{i}.png" for i in range(400)]),
        "references": rng.normal(size=(2, 400, *views)).astype(np.float32),
        "reference_in_mask": pairs(rng, 2, 400),
    }
    absent = () if with_empty_arrays else ("shadows", "in_mask", "population_shadows")
    found = read(arrays | dict.fromkeys(absent))
    assert_unchanged(found, arrays)
    assert found.signals.shadows.shape == (0, 400, *views)
    for name in ("labels", "ids", "references", "reference_in_mask"):
        np.testing.assert_array_equal(getattr(found, name), arrays[name])
    assert found.notes == ()
    assert auc(found, attacks.loss) > 0.6
