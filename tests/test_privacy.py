"""DP-SGD does what it is accounted for, and the canaries' bound is both valid and of use."""

import dataclasses
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from conftest import auc_of, small

import amm_jax
from amm_jax import PureFunctions
from amm_jax.config.training import Train
from amm_jax.data import sources
from amm_jax.privacy import bound
from amm_jax.progress import Progress
from amm_jax.runtime import devices
from amm_jax.runtime.job import claimed
from amm_jax.runtime.train import Job, train
from amm_jax.stages.load import load
from amm_jax.stages.plan import Plan
from amm_jax.stages.train import Training, orders
from amm_jax.stages.user_code import UserCode
from amm_jax.training import PADDING, Recipe

dp_accounting = pytest.importorskip("dp_accounting")
dp_sgd = pytest.importorskip("amm_jax.privacy.dp_sgd")

LEAKAGE_ONLY = {"forge.methods": [], "defence.robust": False}
SHAPE, CLASSES = (20, 20, 1), 10
LINEAR = PureFunctions(
    lambda key, images: jnp.zeros((400, CLASSES)), lambda w, x: x.reshape(len(x), -1) @ w
)
PLAIN_STEPS = {"learning_rate": 1.0, "momentum": 0, "weight_decay": 0, "flip": False, "shift": 0}


def private(noise_multiplier, batch_size, sampling_rate, steps=1):
    return dp_sgd.PrivateTrainer(
        LINEAR,
        Recipe(**Train().recipe() | PLAIN_STEPS | {"batch_size": batch_size}),
        SHAPE,
        1,
        step_count=steps,
        sampling_rate=sampling_rate,
        clip_norm=3.0,
        noise_multiplier=noise_multiplier,
        most_records=40,
    )


def saved_by(trainer, images, labels, resumed=None, seconds=1e9):
    """The states that one job saves, by step."""
    saved = {}
    job = Job("model", trainer, 0, images, labels, lambda _: resumed, saved.__setitem__)
    train([job], seconds, lambda _: None)
    return saved


@pytest.fixture
def records(rng):
    """From dim to bright, so that some gradients are clipped and some are not."""
    images = rng.random((40, *SHAPE)) * np.linspace(10, 255, 40).reshape(-1, 1, 1, 1)
    return images.astype(np.uint8), rng.integers(CLASSES, size=40)


def clipped_sum(images, labels, clip_norm):
    """Of the linear model's gradients at zero weights, and their lengths before."""
    errors = 1 / CLASSES - np.eye(CLASSES)[labels]
    each = np.einsum("np,nc->npc", images.reshape(len(images), -1) / 255, errors)
    lengths = np.linalg.norm(each, axis=(1, 2))
    return np.einsum("npc,n->pc", each, np.minimum(1, clip_norm / lengths)), lengths


@pytest.mark.parametrize("streamed", [False, True])
def test_a_step_clips_each_sampled_record_and_adds_the_noise(records, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(devices, "data_allowance", lambda: 0)
    images, labels = records
    trainer = private(0.01, 20, 0.5)
    (batch,) = trainer.batches(0, 40, 0, 1)
    chosen = batch[batch != PADDING]
    expected, lengths = clipped_sum(images[chosen], labels[chosen], 3.0)
    assert lengths.min() < 3 < lengths.max() and len(chosen) != 20
    state = saved_by(trainer, images, labels)[1]
    noise = -20 * state.variables["params"] - expected
    assert noise.std() == pytest.approx(0.01 * 3.0, rel=0.04)
    assert abs(noise.mean()) < 0.002 and np.abs(noise).max() < 0.15
    assert state.loss == 0


def test_each_step_has_new_noise_and_a_resumed_job_has_the_same(records):
    blank, labels = np.zeros_like(records[0]), records[1]
    trainer = private(2.0, 20, 0.5, steps=3)
    saved = saved_by(trainer, blank, labels, seconds=0)
    weights = np.stack([saved[step].variables["params"].ravel() for step in (1, 2, 3)])
    noises = np.diff(weights, axis=0, prepend=0)
    assert noises[0].std() == pytest.approx(2.0 * 3.0 / 20, rel=0.04)
    assert np.abs(np.corrcoef(noises) - np.eye(3)).max() < 0.06

    whole = saved_by(trainer, *records, seconds=0)
    resumed = saved_by(trainer, *records, resumed=(1, whole[1]))
    np.testing.assert_array_equal(resumed[3].variables["params"], whole[3].variables["params"])


def test_every_record_joins_every_batch_by_its_own_coin():
    batches = private(1.0, 4, 0.1).batches(0, 40, 0, 10_000)
    joined = (batches[:, :, None] == np.arange(40)).sum(1)
    assert joined.max() == 1 and joined.sum(1).min() == 0
    np.testing.assert_allclose(joined.mean(0), 0.1, atol=0.012)
    assert joined.sum(1).var() == pytest.approx(40 * 0.1 * 0.9, rel=0.1)
    assert abs(np.corrcoef(joined[1:].ravel(), joined[:-1].ravel())[0, 1]) < 0.01


def prepared(config, folder, **code):
    """The training of an audit, and its target's and shadows' orders."""
    code = UserCode(**code).with_config(config)
    with claimed(folder, ()) as own:
        inputs = load(config, code, own, Progress(False))
    wanted = orders(inputs, Plan([], [], 0, False, None, []))
    return Training(config, code, inputs, own, Progress(False)), wanted


def test_the_promise_is_that_of_the_trainer_whatever_the_coins(tmp_path):
    config = small(privacy__epsilon=2, privacy__canaries=100, model__name="cnn")
    training, wanted = prepared(config, tmp_path)
    making = training.inputs.making
    assert making.built_in == training.inputs.model_name == "cnn_groupnorm"
    assert len({len(order.all_rows) for order in wanted.all()}) > 1
    (trainer,) = {training._trainer(making, order) for order in wanted.all()}
    assert trainer.sampling_rate == config.train.batch_size / 250
    sampled = dp_accounting.PoissonSampledDpEvent(
        trainer.sampling_rate, dp_accounting.GaussianDpEvent(trainer.noise_multiplier)
    )
    spent = dp_accounting.pld.PLDAccountant().compose(sampled, trainer.steps).get_epsilon(1e-5)
    assert 1.97 < spent <= 2


def test_each_mitigation_has_checkpoints_of_its_own(tmp_path):
    def key(**settings):
        training, wanted = prepared(small(**settings), tmp_path)
        making, order = training.inputs.making, wanted.target[0]
        identity = training._identity(making, training._trainer(making, order))
        return training._checkpoints(order, identity).path.name

    changes = [
        {},
        {"train__label_smoothing": 0.1},
        {"train__mixup": 0.1},
        {"privacy__epsilon": 1},
        {"privacy__epsilon": 2},
        {"privacy__epsilon": 2, "privacy__delta": 1e-6},
        {"privacy__epsilon": 2, "privacy__clip_norm": 2},
        {"privacy__canaries": 20},
    ]
    assert len({key(**change) for change in changes}) == len(changes)


def test_canaries_are_mislabelled_and_apart_and_follow_fair_coins(tmp_path):
    plain = prepared(small(), tmp_path)[0].inputs
    training, wanted = prepared(small(privacy__canaries=1000), tmp_path)
    data, split = training.inputs.data, training.inputs.split
    assert set(np.flatnonzero(data.labels != plain.data.labels)) == set(split.canaries)
    for role in ("members", "non_members", "population"):
        np.testing.assert_array_equal(getattr(split, role), getattr(plain.split, role))
    others = np.concatenate([split.pool, split.population, split.spare])
    assert len(split.canaries) == 1000 and not np.isin(split.canaries, others).any()

    coins = np.array([np.isin(split.canaries, order.all_rows) for order in wanted.all()])
    assert (coins[1] != coins[2]).all() and (coins[3] != coins[4]).all()
    assert np.abs(np.corrcoef(coins[[0, 1, 3]]) - np.eye(3)).max() < 0.1
    counts = [len(dataclasses.replace(split, seed=s).planted("target")) for s in range(300)]
    assert np.mean(counts) == pytest.approx(500, abs=3)
    assert np.var(counts) == pytest.approx(250, rel=0.25)


@pytest.fixture(scope="module")
def with_canaries(tmp_path_factory):
    out = tmp_path_factory.mktemp("canaries")
    config = amm_jax.load_config("digits", LEAKAGE_ONLY | {"privacy.canaries": 200})
    return config, out, amm_jax.run_audit(config, out, progress=False)


def test_without_dp_the_canaries_show_an_epsilon_and_stay_out_of_the_other_figures(with_canaries):
    config, out, results = with_canaries
    privacy = results["privacy"]
    assert privacy["epsilon_lower_bound"] > 1.5
    assert (privacy["delta"], privacy["confidence"], privacy["promise"]) == (1e-5, 0.99, None)
    assert privacy["canaries"]["count"] == 200 and privacy["canaries"]["auc"] > 0.9
    assert results["setting"]["scored"] == [config.data.train_size] * 2
    trained_on = amm_jax.load_run(out).signals.in_mask.sum(1)
    assert (trained_on == config.data.train_size).all()


def test_coins_that_no_model_followed_give_no_bound(with_canaries, rng):
    config, out, _ = with_canaries
    inputs = prepared(config, out)[0].inputs
    rows = inputs.split.canaries
    logits = np.asarray(amm_jax.load_run(out).target(inputs.data.images[rows] / np.float32(255)))
    scores = scipy.special.log_softmax(logits, 1)[np.arange(200), inputs.data.labels[rows]]
    bounds = [bound.epsilon_lower_bound(scores, rng.random(200) < 0.5, 1e-5) for _ in range(100)]
    assert bounds.count(0) >= 95


def test_with_dp_the_bound_stays_under_the_promise(tmp_path):
    settings = LEAKAGE_ONLY | {"privacy.canaries": 200, "privacy.epsilon": 1, "train.epochs": 8}
    results = amm_jax.run_audit(amm_jax.load_config("digits", settings), tmp_path, progress=False)
    assert (
        results["privacy"]["epsilon_lower_bound"] <= results["privacy"]["promise"]["epsilon"] == 1
    )
    assert results["privacy"]["canaries"]["auc"] < 0.7 and auc_of(results, "combined") < 0.6
    assert results["setting"]["mitigations"]["dp_sgd"]
    assert results["models"][0]["test_accuracy"] > 0.25


@pytest.mark.parametrize("epsilon", [0.0, 1.0, 2.0])
def test_the_bound_is_valid_and_tight_for_randomised_response(epsilon, rng):
    """Each coin is told truly with the chance that epsilon allows, which is the worst case."""
    planted = rng.random((100, 1000)) < 0.5
    told = planted == (rng.random(planted.shape) < scipy.special.expit(epsilon))
    bounds = [
        bound.epsilon_lower_bound(t * 1.0, p, 1e-7) for t, p in zip(told, planted, strict=True)
    ]
    assert np.mean(np.array(bounds) > epsilon) <= 0.02
    assert np.median(bounds) >= epsilon - 0.35


def test_with_every_guess_right_the_bound_pays_for_five_tries():
    planted = np.arange(200) < 100
    expected = scipy.special.logit((0.01 / 5) ** (1 / 200))
    assert bound.epsilon_lower_bound(planted * 1.0, planted, 0) == pytest.approx(expected)
    assert bound.epsilon_lower_bound(planted * -1.0, planted, 0) == 0


def test_delta_weakens_the_bound_as_in_jax_privacy():
    from jax_privacy.auditing import CanaryScoreAuditor, Explicit

    auditor = CanaryScoreAuditor(np.arange(100) < 60, np.arange(100) < 3)
    theirs = auditor.epsilon_one_run(0.01, 1e-4, threshold_strategy=Explicit(0.5))
    assert bound.p_value(200, 63, 60, theirs, 1e-4) == pytest.approx(0.01, rel=1e-3)


class WithBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(10)(nn.BatchNorm(not train)(x.reshape(len(x), -1)))


CENTRED_ON_ITS_BATCH = PureFunctions(
    lambda key, images: jax.random.normal(key, (64, 10)),
    lambda w, x: (x - x.mean(0, keepdims=True)).reshape(len(x), -1) @ w,
)


def own_training(images, labels, seed):
    raise AssertionError("it must not be called")


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"train__mixup": 0.2}, {}, "two gradients"),
        ({"train__function": f"{__file__}:own_training"}, {}, "inside train.function"),
        ({"privacy__delta": 0.01}, {}, "promises nothing"),
        ({"privacy__canaries": 1500}, {}, "there are 1297"),
        ({"privacy__canaries": 5}, {}, "20 or more"),
        ({"shadows__count": 0}, {"target": jnp.ravel}, "trains nothing"),
        ({}, {"architecture": WithBatchNorm()}, "batch_stats/BatchNorm_0"),
        ({}, {"architecture": CENTRED_ON_ITS_BATCH}, "statistics of its batches"),
    ],
)
def test_what_cannot_be_private_is_refused_before_training(settings, code, message, tmp_path):
    with pytest.raises(amm_jax.InputError, match=message):
        amm_jax.run_audit(small(privacy__epsilon=1, **settings), tmp_path, progress=False, **code)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_pretrained_statistics_may_stay_frozen_under_a_private_head(tmp_path):
    torch = pytest.importorskip("torch")

    def net(num_classes):
        layers = (torch.nn.Flatten(), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, num_classes))
        return torch.nn.Sequential(*layers)

    torch.save(net(3).state_dict(), tmp_path / "start.pt")
    settings = {"privacy__epsilon": 8, "train__init": tmp_path / "start.pt", "train__shift": 0}
    with pytest.raises(amm_jax.InputError, match=r"train\.freeze"):
        prepared(small(**settings), tmp_path / "out", architecture=net)
    config = small(train__freeze="trunk", **settings)
    training, wanted = prepared(config, tmp_path / "out", architecture=net)
    model = training.obtain(wanted.target)[0].load()
    np.testing.assert_array_equal(model.variables["buffers"]["1.running_mean"], 0)
    data, rows = training.inputs.data, training.inputs.split.non_members
    predicted = model(data.images[rows] / np.float32(255)).argmax(1)
    assert np.mean(predicted == data.labels[rows]) > 0.4


def test_a_missing_extra_is_named_before_the_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_privacy", None)
    monkeypatch.delattr(sources, "load")
    with pytest.raises(amm_jax.InputError, match="`dp` extra"):
        amm_jax.run_audit(small(privacy__epsilon=1), tmp_path, progress=False)


def test_a_given_target_gets_no_bound(with_canaries, tmp_path):
    config, out, _ = with_canaries
    inputs = prepared(config, out)[0].inputs
    rows = inputs.split.pool
    arrays = {"images": inputs.data.images[rows], "labels": inputs.data.labels[rows]}
    np.savez(tmp_path / "d.npz", is_member=np.isin(rows, inputs.split.members), **arrays)
    settings = LEAKAGE_ONLY | {"privacy.canaries": 200, "references.steps": 0}
    given = amm_jax.load_config({"data": {"source": str(tmp_path / "d.npz")}}, settings)
    target = amm_jax.load_run(out).target
    results = amm_jax.run_audit(given, tmp_path / "out", target=target, progress=False)
    assert "privacy" not in results and results["setting"]["mitigations"] is None
    assert any(line.startswith("Canaries") for line in results["left_out"])


def test_label_smoothing_does_not_hide_members_from_an_audit_without_shadows(tmp_path):
    settings = {"train.label_smoothing": 0.1, "shadows.count": 0, "references.steps": 0}
    config = amm_jax.load_config("digits", LEAKAGE_ONLY | settings | {"train.shift": 0})
    results = amm_jax.run_audit(config, tmp_path, progress=False)
    assert auc_of(results, "combined") > auc_of(results, "loss") + 0.06
