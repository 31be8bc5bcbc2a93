import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from amm_jax import metrics
from amm_jax.defence import classifier, features, gradient, noise, probes, robust
from amm_jax.report.findings import Trial
from amm_jax.results import Condition
from amm_jax.stages.diagnose import matched_confidence
from amm_jax.views import draw_moves


def test_ar_mia_is_the_log_of_the_paper_s_product():
    norms, strength = np.geomspace(1e-30, 0.4, 40), np.linspace(0.01, 1, 40)
    scores = gradient.ar_mia(np.log(strength), np.log(norms), 20.0)
    np.testing.assert_allclose(scores, np.log(np.tanh(20 * norms) * strength), rtol=1e-4)
    assert np.isfinite(gradient.ar_mia(np.zeros(2), np.array([-500.0, 500.0]), 20.0)).all()


def test_mfd_s_threshold_wrongs_the_stated_share_of_members(rng):
    log_norms = rng.normal(size=1000)
    assert (log_norms <= gradient.mfd_threshold(log_norms, 0.05)).mean() == pytest.approx(0.05)


def test_the_feature_baselines_against_numpy(rng):
    reference, points = rng.normal(size=(60, 3)), rng.normal(size=(9, 3))
    labels = np.arange(60) % 2 * 2  # class 1 has no reference point
    means = np.array([reference[labels == c].mean(0) for c in (0, 2)])
    precision = np.linalg.inv(np.cov((reference - means[labels // 2]).T, ddof=0))
    distances = [min((x - mean) @ precision @ (x - mean) for mean in means) for x in points]
    np.testing.assert_allclose(
        features.mahalanobis(points, reference, labels, 3), np.negative(distances), rtol=5e-3
    )

    nearest = np.sort(np.linalg.norm(points[:, None] - reference, axis=2), 1)[:, :20]
    np.testing.assert_allclose(
        features.lid(points, reference), 1 / np.log(nearest / nearest[:, -1:]).mean(1), rtol=1e-4
    )


def test_a_signed_gradient_step_leaves_an_imprint_and_other_noise_does_not(rng):
    smooth = gaussian_filter(rng.normal(size=(3, 32, 32, 3)), (0, 2, 2, 0)).astype(np.float32)
    image, slopes = 0.5 + smooth[0], smooth[1:]

    def imprint(perturbation):
        return np.asarray(
            probes.imprint(probes.faint_detail(image + 4 / 255 * perturbation), slopes)
        )

    aligned, unrelated = imprint(np.sign(slopes[0]))
    assert aligned.min() > 6 and np.abs(unrelated).max() < 2 and np.abs(imprint(0)).max() < 2


def test_the_dead_zone_wipes_what_a_forger_adds_to_a_blank_background_and_spares_the_rest():
    levels = np.array([0, 3, 4, 6, 8, 100, 247, 249, 251, 255])
    cleaned = 255 * probes.cleaned(levels / 255, 4 / 255)
    np.testing.assert_allclose(cleaned, [0, 0, 0, 4, 8, 100, 247, 251, 255, 255], atol=1e-9)
    np.testing.assert_array_equal(probes.cleaned(levels / 255, 0.0), levels / 255)


def test_the_noise_gate_knows_sign_steps_that_it_was_not_shown(rng):
    fields = gaussian_filter(rng.normal(128, 150, (600, 16, 16, 3)), (0, 1.5, 1.5, 0))
    learned, tested = np.split(fields.clip(0, 255).astype(np.uint8), 2)
    gate = noise.fit(0, noise.features(learned), [noise.features(noise.noisy(learned, 0))])
    stepped = (tested + 8 * rng.choice([-1, 1], tested.shape)).clip(0, 255).astype(np.uint8)
    purities = (classifier.all_log_odds(gate, noise.features(x)) for x in (tested, stepped))
    assert metrics.auc(*purities) > 0.99


def test_moves_follow_their_seed_and_the_recipe():
    first, second = (draw_moves(seed, 6, False, 4) for seed in (0, 1))
    assert not first.flips.any() and np.abs(first.offsets).max() <= 4 and not first.offsets[0].any()
    assert len({tuple(offset) for offset in first.offsets}) == 7
    assert (first.offsets != second.offsets).any()


@pytest.mark.parametrize(("augmented", "gradients"), [(True, True), (False, False)])
def test_the_robust_score_finds_members_and_rejects_brittle_forgeries(rng, augmented, gradients):
    def answers(gain, brittle):
        target, reference = rng.normal(0, 2, (500, 1)) + rng.normal(0, 0.5, (2, 500, 2))
        denoised = target + gain - brittle + rng.normal(0, 0.1, (500, 2))
        values = (
            target + gain,
            reference[:, None],
            denoised,
            rng.normal(5 * brittle, 1, (500, 2, 2)),
        )
        return probes.Answers(*(value.astype(np.float32) for value in values))

    kinds = (([2, 2 * augmented], 0), (0, 0), ([4, 0], 1))
    members, honest, forged = (answers(*kind) for kind in kinds)
    parameters = robust.fit(0, members, honest, [forged], [], gradients)
    blinded = robust.scores(parameters, forged._replace(imprint=0 * forged.imprint))
    assert np.array_equal(blinded, robust.scores(parameters, forged)) != gradients

    members, honest, forged = (
        np.asarray(robust.scores(parameters, answers(*kind))) for kind in kinds
    )
    assert metrics.auc(members[0], honest[0]) > 0.83
    assert metrics.auc(members[0], forged[0]) > 0.95
    assert metrics.auc(members[1], forged[1]) > 0.95


def test_matched_confidence_sees_the_slope_and_not_the_confidence(rng):
    margins = rng.normal(7, 2, 4000), rng.normal(11, 2, 4000)

    def aucs(flatter):
        members, forged = (
            {"mfd": -np.logaddexp(0, m) + rng.normal(-lower, 0.3, len(m))}
            for m, lower in zip(margins, (0, flatter), strict=True)
        )
        return [
            row.auc
            for row in matched_confidence(Trial(Condition("mfa", 0.1), members, forged, *margins))
        ]

    assert len(aucs(0)) >= 4 and np.allclose(aucs(0), 0.5, atol=0.12)
    assert min(aucs(1)) > 0.95
