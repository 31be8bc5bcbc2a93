"""A run folder that the released code wrote opens whole."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tomli_w
from conftest import SMALL, auc_of, finish, start
from sklearn.datasets import load_digits

import amm_jax
import amm_jax.attacks

# With one pair of references, the released calibration.npz lists only two of the shadows.
CONFIG = SMALL | {"defence": {"references": 1}}
PUBLISHED = ("loss", "attack_r", "lira_online", "lira_offline", "rmia_online")


@pytest.fixture(scope="module")
def old(released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    (folder / "audit.toml").write_text(tomli_w.dumps(CONFIG))
    command = ("audit", folder / "audit.toml", "--out", folder / "run")
    finish(start(*command, PYTHONPATH=str(released), PYTHONSAFEPATH="1"))
    results = json.loads((folder / "run/results.json").read_text())
    assert "leakage" not in results
    return folder / "run", results


def test_it_forges_and_verifies(old, tmp_path):
    digits, run = load_digits(), amm_jax.load_run(old[0])
    rows = run.records.ids[~run.is_member].astype(int)
    images = np.rint(digits.images[rows] * 255 / 16).astype(np.uint8)
    np.savez(tmp_path / "honest.npz", images=images, labels=digits.target[rows])
    amm_jax.forge_images(old[0], tmp_path / "honest.npz", tmp_path / "forged", progress=False)
    honest, forged = (
        amm_jax.verify_claims(old[0], tmp_path / name, tmp_path / "out", 0.05, progress=False)
        for name in ("honest.npz", "forged")
    )
    scores = [claim["robust"] for claim in honest["claims"]]
    np.testing.assert_allclose(scores, run.scores["robust"][~run.is_member], atol=1e-2)
    assert "relabelled" in honest["holds_for"]
    assert forged["counts"]["looks forged"] > 3 * honest["counts"]["looks forged"]


def test_load_run_gives_all_of_it(old):
    run = amm_jax.load_run(old[0])
    assert run.results["metrics"] == old[1]["metrics"] and run.results.leakage.shown is not None
    assert len(run.shadows) == 4 and "roc" in run.figures
    np.testing.assert_allclose(
        amm_jax.attacks.attack_r(run.signals), run.scores["attack_r"], atol=1e-3
    )


def test_it_is_audited_again_without_training(old, tmp_path):
    out = shutil.copytree(old[0], tmp_path / "run")
    before = set(out.glob("checkpoints/*/*"))
    results = amm_jax.run_audit(CONFIG, out, progress=False)
    assert set(out.glob("checkpoints/*/*")) == before
    for name in PUBLISHED:
        assert auc_of(results, name) == pytest.approx(auc_of(old[1], name), abs=2e-3)


def test_a_user_s_results_json_in_it_is_not_taken_for_ours(old, tmp_path):
    out = shutil.copytree(old[0], tmp_path / "run")
    (out / "results.json").write_text("[1, 2]")
    with pytest.raises(amm_jax.InputError, match="did not write"):
        amm_jax.run_audit(CONFIG, out, progress=False)


GIVEN = """
import sys, jax, amm_jax

def load(scale=1):
    model = amm_jax.init_model("cnn", jax.random.key(0), (8, 8, 1))
    return lambda images: scale * model(images)

if __name__ == "__main__":
    config = {"data": {"source": sys.argv[1]}, "forge": {"methods": []}}
    amm_jax.run_audit(config, sys.argv[2], target=load(), progress=False)
"""


def test_a_given_function_is_known_again_by_its_answers(released, tmp_path, rng):
    """The program that it lowers to has changed with the built-in network that it calls."""
    data, run = tmp_path / "data.npz", tmp_path / "run"
    images = rng.integers(0, 256, (40, 8, 8), np.uint8)
    np.savez(data, images=images, labels=np.arange(40) % 10, is_member=np.arange(40) < 20)
    environment = os.environ | {"PYTHONPATH": str(released), "PYTHONSAFEPATH": "1"}
    subprocess.run([sys.executable, "-c", GIVEN, data, run], env=environment, check=True)
    names = {"__name__": "given"}
    exec(GIVEN, names)
    options = {"method": "i_fgsm", "progress": False}
    files = amm_jax.forge_images(run, data, tmp_path / "same", target=names["load"](), **options)
    assert len(files) == 40
    with pytest.raises(amm_jax.InputError, match="not the one that this run audited"):
        amm_jax.forge_images(run, data, tmp_path / "other", target=names["load"](2), **options)
