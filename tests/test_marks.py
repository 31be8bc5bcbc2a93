"""The coins, the test and its guarantee, on arrays."""

import dataclasses
import hashlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from sklearn.datasets import load_digits

import amm_jax
from amm_jax import InputError
from amm_jax.jobs import prove as prove_job
from amm_jax.marks import manifest, preference, twins
from amm_jax.marks.proof import Proof

DIGITS = np.rint(load_digits().images[..., None] * 255 / 16).astype(np.uint8)
LABELS = load_digits().target
WEIGHTS = np.cos(np.arange(64 * 10).reshape(64, 10) ** 2).astype(np.float32)
FORMAT_1_COST = manifest._SCRYPT_COST


@pytest.fixture(autouse=True)
def quick_hash(monkeypatch):
    monkeypatch.setattr(manifest, "_SCRYPT_COST", 2)


def linear(images):
    return images.reshape(len(images), -1)[:, :64] @ WEIGHTS


def _kernel_sum(known, weights, images):
    distances = jnp.square(images.reshape(len(images), 1, -1) - known[None]).sum(2)
    return jnp.exp(-2 * distances) @ weights


def fitted(images, labels):
    """A kernel classifier that learns its images by heart."""
    known = images.reshape(len(images), -1) / np.float32(255)
    kernel = np.exp(-2 * np.square(known[:, None] - known).sum(2))
    weights = np.linalg.solve(kernel, 5 * np.eye(10)[labels]).astype(np.float32)
    return jax.tree_util.Partial(_kernel_sum, known, weights)


def test_format_1_has_a_known_answer(monkeypatch):
    monkeypatch.setattr(manifest, "_SCRYPT_COST", FORMAT_1_COST)
    images = (np.arange(12 * 17 * 20 * 3) ** 2 % 251).astype(np.uint8).reshape(12, 17, 20, 3)
    images[6:] = images[6:, :, :, :1]
    marked = amm_jax.mark(images, ["é", "b", "c"] * 4, seed=1)
    assert marked.commitment == "67447f63-70648b58-1c6a55e6-5de82468"
    assert manifest.toss(marked.manifest).coins.tolist() == [0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0]
    assert hashlib.sha256(marked.images.tobytes()).hexdigest()[:16] == "0ef3088561395ec8"
    assert amm_jax.prove(linear, marked).z == pytest.approx(2.2189, abs=1e-3)


def test_the_coins_are_the_documented_hash_of_the_manifest():
    entry = manifest.Entry(name="é.png", label=None, sha256="a" * 64)
    found = manifest.toss(manifest.Manifest(format=1, levels=8, key="b" * 64, images=(entry,)))
    images = '[{"label":null,"name":"\\u00e9.png","sha256":"' + "a" * 64 + '"}]'
    text = '{"format":1,"images":' + images + ',"key":"' + "b" * 64 + '","levels":8}'
    digest = hashlib.sha256(text.encode()).digest()
    slow = hashlib.scrypt(digest, salt=b"amm-jax marks 1", n=2, r=8, p=1, dklen=32)
    assert found.coins.tolist() == [hashlib.shake_256(b"coins" + slow).digest(1)[0] % 2]
    assert found.commitment.replace("-", "") == hashlib.shake_256(b"commitment" + slow).hexdigest(
        16
    )


def test_any_change_tosses_all_the_coins_anew():
    original = amm_jax.mark(DIGITS[:400], LABELS[:400], seed=0).manifest
    *rest, last = original.images
    changes = [
        {"levels": 7},
        {"key": "0" * 64},
        {"images": tuple(rest)},
        {"images": (*rest[:-1], last, rest[-1])},
        *(
            {"images": (*rest, last.model_copy(update={field: "0" * 64}))}
            for field in manifest.Entry.model_fields
        ),
    ]
    before = manifest.toss(original)
    for change in changes:
        after = manifest.toss(original.model_copy(update=change))
        assert 0.4 < (after.coins[:398] == before.coins[:398]).mean() < 0.6
        assert after.commitment != before.commitment


def test_the_marks_are_secret_even_with_a_known_seed():
    keys = [amm_jax.mark(DIGITS[:3]).manifest.key for _ in range(2)]
    keys += [amm_jax.mark(DIGITS[i : i + 3], seed=0).manifest.key for i in (0, 1, 0)]
    assert len(set(keys)) == 4 and keys[2] == keys[4]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_images_come_back_in_their_own_form_and_within_the_budget(dtype):
    expected = amm_jax.mark(DIGITS[:20], epsilon=5 / 255, seed=0).images
    given = DIGITS[:20] if dtype is np.uint8 else (DIGITS[:20] / 255).astype(dtype)
    found = amm_jax.mark(given, epsilon="5/255", seed=0).images
    np.testing.assert_array_equal(
        found, expected if dtype is np.uint8 else expected / np.float32(255)
    )
    assert np.abs(expected.astype(int) - DIGITS[:20]).max() == 5


def test_rounding_to_8_bits_counts_against_the_budget(rng):
    images = rng.random((20, 8, 8, 3))
    assert 7 / 255 < np.abs(amm_jax.mark(images).images - images).max() <= 8 / 255


def test_a_mark_scales_with_its_image_and_is_its_own_mirror_image():
    small, large = (twins.mark("key", 3, (*size, 3), False, 8) for size in ((32, 32), (320, 640)))
    assert np.abs(small - large.reshape(32, 10, 32, 20, 3).mean((1, 3))).mean() < 0.5  # at edges
    np.testing.assert_array_equal(large, large[:, ::-1])
    assert np.abs(np.diff(large, axis=0)).max() <= 2 and np.abs(large).mean() > 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DIGITS[:4, :, :, 0],), "height, width, channels"),
        ((DIGITS[:4].transpose(0, 3, 1, 2),), "1 or 3 channels"),
        ((DIGITS[:0],), "no images"),
        ((DIGITS[:4] * 1.0,), r"floats in \[0, 1\]"),
        ((DIGITS[:4] * np.nan,), r"floats in \[0, 1\]"),
        (([DIGITS[0], DIGITS[1, 1:]],), "differ in size"),
        ((DIGITS[:4], LABELS[:3]), "Give 4 labels"),
        ((DIGITS[:4], None, 8), "8/255"),
        ((DIGITS[:4], None, 0), "1/255"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        amm_jax.mark(*arguments)


OWNERS_LABELS = {
    "the trainer's": LABELS,
    "other names": np.array(list("jihgfedcba"))[LABELS],
    "coarser": LABELS // 5,
    "none": None,
}


@pytest.mark.parametrize("kind", OWNERS_LABELS)
def test_training_on_the_published_twins_shows_and_on_the_originals_does_not(kind):
    own = OWNERS_LABELS[kind]
    marked = amm_jax.mark(DIGITS[:256], None if own is None else own[:256], seed=0)
    trained = amm_jax.prove(fitted(marked.images, LABELS[:256]), marked)
    assert trained.shown and trained.p_value < 1e-12 and trained.preferred > 200
    assert amm_jax.prove(fitted(DIGITS[:256], LABELS[:256]), marked).p_value > 0.05


def test_the_owner_s_labels_mend_the_model_s_mistakes():
    """Training has raised class 0 in twin 0. In the last image class 1 is still ahead."""
    logits = np.zeros((10, 2, 1, 2))
    logits[:, :, 0, 0] = [2.0, 1.0]
    logits[9, :, 0, 0] = [-0.5, -1.5]
    answers = preference.summarised(logits)
    assert preference.preferences(answers, ["a"] * 10)[9] > 0
    assert preference.preferences(answers, ["a"] * 9 + ["b"])[9] < 0


def test_the_p_value_bounds_the_exact_chance_and_is_tight(rng):
    coins = np.array(list(itertools.product((0, 1), repeat=12)))
    ratios = []
    for weights in (np.ones(12), np.r_[1, 1, np.zeros(10)], *rng.standard_cauchy((5, 12))):
        z = np.sort([preference.z_score(weights, row) for row in coins])
        exact = 1 - np.searchsorted(z, z - 1e-9) / len(z)
        ratios.append(
            max(
                chance / preference.p_value(one)
                for chance, one in zip(exact, z, strict=True)
                if one > 1
            )
        )
    assert max(ratios) == pytest.approx(1)
    assert preference.p_value(60) > 0


def hostile(kind):
    """A model of NumPy arrays that is the same each time it is made, and what it was asked."""
    rng, asked = np.random.default_rng(0), []

    def predict(images):
        images = np.asarray(images)
        asked.append(images.tobytes())
        logits = linear(images)
        if kind == "stateful":
            logits[:, 0] += np.arange(len(images))[::-1] + len(asked)
        if kind == "random":
            logits = rng.normal(size=logits.shape)
        if kind == "NaN" and len(asked) > 1:
            logits[images[:, 0, 3, 0] > 0.8] = np.nan
        if kind == "labels only":
            logits = np.eye(10)[logits.argmax(1)]
        return logits

    return predict, asked


@pytest.mark.parametrize("kind", ["stateful", "random", "NaN", "labels only"])
@pytest.mark.filterwarnings("ignore:The model's probabilities")
def test_no_model_can_tell_the_coins_from_its_queries(kind, monkeypatch):
    marked = amm_jax.mark(DIGITS[:128], LABELS[:128], seed=0)
    predict, asked = hostile(kind)
    proof = amm_jax.prove(predict, marked)
    tossed = manifest.toss(marked.manifest)
    monkeypatch.setattr(prove_job, "toss", lambda _: tossed._replace(coins=1 - tossed.coins))
    predict, asked_again = hostile(kind)
    assert amm_jax.prove(predict, marked).z == -proof.z != 0
    assert asked == asked_again and not proof.shown
    assert (proof.unanswered > 0) == (kind == "NaN") == ("NaN" in proof.verdict)


def test_ties_prove_nothing_and_a_model_without_answers_is_refused():
    marked = amm_jax.mark(DIGITS[:128], seed=0)
    proof = amm_jax.prove(lambda images: 0 * linear(images), marked)
    assert (proof.p_value, proof.undecided) == (1, 128)
    with pytest.raises(InputError, match="NaN"):
        amm_jax.prove(lambda images: jnp.nan * linear(images), marked)


def test_probabilities_and_logits_give_the_same_proof():
    marked = amm_jax.mark(DIGITS[:128], LABELS[:128], seed=0)
    models = [
        lambda images: jax.nn.softmax(linear(images)),
        lambda images: scipy.special.softmax(linear(np.asarray(images)), 1),
    ]
    expected = amm_jax.prove(linear, marked).z
    assert [amm_jax.prove(one, marked).z for one in models] == pytest.approx(
        [expected] * 2, abs=0.01
    )


def test_collections_that_were_not_trained_on_stay_within_the_rate():
    """Half are one image many times, whose preferences are as alike as they can be."""
    model = fitted(DIGITS[:256], LABELS[:256])
    z = np.array(
        [
            amm_jax.prove(model, amm_jax.mark(DIGITS[rows], LABELS[rows], seed=seed)).z
            for seed in range(50)
            for rows in (np.arange(32) + 300 + 20 * seed, np.full(32, 300 + seed))
        ]
    )
    assert abs(z.mean()) < 0.3 and 0.8 < z.std() < 1.2
    assert sum(preference.p_value(one) <= 0.01 for one in z) <= 1


def test_a_posted_commitment_is_checked():
    marked, other = (amm_jax.mark(DIGITS[:128], seed=seed) for seed in (0, 1))
    posted = f" {marked.commitment.upper().replace('-', ' ')}\n"
    assert amm_jax.prove(linear, marked, commitment=posted).commitment_checked
    for wrong in (other.commitment, marked.commitment[:8], ""):
        with pytest.raises(InputError, match="not the marks"):
            amm_jax.prove(linear, marked, commitment=wrong)


def test_the_verdict_says_what_a_forger_would_have_spent():
    strong = Proof(1e-12, 7.2, 500, 350, 0, 0, "c", False, "m", {}, {})
    assert "1e+12 tries" in strong.verdict and "9,500 years" in strong.verdict
    assert "afford" not in strong.verdict and "by hand" not in strong.verdict
    weak = dataclasses.replace(strong, p_value=1e-3, settings={"data.crop": 0.9})
    assert "5 minutes" in weak.verdict and "afford" in weak.verdict
    assert "by hand: data.crop" in weak.verdict
    none = dataclasses.replace(strong, p_value=0.02)
    assert none.verdict.startswith("No evidence") and "tries" not in none.verdict
    assert all("who made or owns" in proof.verdict for proof in (strong, weak, none))
