import csv

import numpy as np
import pytest
from conftest import auc_of
from sklearn.datasets import load_digits

import amm_jax
from amm_jax.config import reading
from amm_jax.config.sweep import Sweep
from amm_jax.jobs import sweep
from amm_jax.stages.plan import Means, make_plan


def test_a_grid_shares_models_and_goes_on_past_a_failed_cell(small_file, small_run, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        f"base = '{small_file}'\n[grid]\nseed = [0, 1]\nshadows.count = [2, 4, 5]\n[show]\nscores "
        "= ['ar_rmia', 'rmia']\n"
    )
    out = tmp_path / "out"
    found = amm_jax.run_sweep(tmp_path / "sweep.toml", out, progress=False)
    assert len(found["failed"]) == 2
    assert all(
        "count=2" in name and "needs 4 shadows" in why for name, why in found["failed"].items()
    )
    assert len(list(out.glob("checkpoints/*"))) == 2 * (1 + 5)

    with (out / "sweep.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (row["score"], row["against"], row["shadows.count"]) == ("rmia", "mfa", "4")
        ]
    aucs = [float(row["auc"]) for row in rows]
    assert aucs[0] == auc_of(small_run[1], "rmia", "mfa")
    accuracies = [float(row["test_accuracy"]) for row in rows]
    assert accuracies[0] == small_run[1]["models"][0]["test_accuracy"]
    lines = (out / "tables.md").read_text().splitlines()
    assert sum(line.startswith("| --- ") for line in lines) == 1
    (line,) = (line for line in lines if line.startswith("| 4 | mfa |"))
    for values in (aucs, accuracies):
        assert f"| {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f} |" in line
    assert any(line.startswith("| 5 | mfa |") for line in lines)
    assert (out / "figures/trade-off.png").read_bytes().startswith(b"\x89PNG")
    assert rf"{np.mean(aucs):.3f} $\pm$" in (out / "tables.tex").read_text()
    assert (out / "figures/ar_rmia.pdf").read_bytes().startswith(b"%PDF")

    stored = {
        path: path.stat().st_mtime_ns
        for path in (*out.glob("checkpoints/*/*"), *out.glob("artifacts/*"))
    }
    again = amm_jax.run_sweep(
        tmp_path / "sweep.toml", out, ["shadows.count=4", "seed=0"], progress=False
    )
    assert again["rows"][0]["auc"] == found["rows"][0]["auc"]
    assert stored == {
        path: path.stat().st_mtime_ns
        for path in (*out.glob("checkpoints/*/*"), *out.glob("artifacts/*"))
    }


@pytest.mark.parametrize("name", reading.presets(reading.PRESETS / "sweeps"))
def test_every_cell_of_the_shipped_sweeps_can_be_planned(name, tmp_path, monkeypatch):
    planned = []

    def plan_only(config, code, *_):
        means = Means(config.shadow_count(False), config.data.population)
        planned.append(make_plan(config, code, means))
        raise amm_jax.InputError("planned")

    monkeypatch.setattr(sweep, "audit", plan_only)
    assert set(amm_jax.run_sweep(name, tmp_path, progress=False)["failed"].values()) == {"planned"}
    assert planned


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", r"under \[set\]"),
        ("base = 'digits'\n[grid]\nseed = 1", "must list"),
        ("base = 'digits'\n[grid]\nsede = [1]", "Did you mean seed"),
        ("base = 'digits'\nunset = 'targit'", "targit, which is no setting"),
        ("base = 'digits'\n[cases.a]\ntrain.epochs = 1", r"under \[set\]"),
        ("base = 'digits'\n[cases.a]\nscale.train.flip = 2", "a setting that is a number"),
    ],
)
def test_bad_sweeps(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(amm_jax.InputError, match=message):
        amm_jax.run_sweep(tmp_path / "sweep.toml", tmp_path / "out")


def test_a_sweep_keeps_warnings_and_each_epsilon_s_honest_row(small_file, small_run, tmp_path):
    digits = load_digits()
    images = np.rint(digits.images[:400] * 255 / 16).astype(np.uint8)
    images[200:] //= 2
    np.savez(
        tmp_path / "d.npz",
        images=images,
        labels=digits.target[:400],
        is_member=np.arange(400) < 200,
    )
    (tmp_path / "sweep.toml").write_text(
        "[set]\ndata.source = 'd.npz'\nmodel.name = 'mlp'\nshadows.count = 4\n"
        "defence.robust = false\n"
        "train = { epochs = 20, batch_size = 50, learning_rate = 0.05, flip = false, shift = 0 }\n"
        "forge = { methods = ['mfa'], steps = 16 }\n[grid]\nforge.epsilon = ['1/255', '64/255']\n"
        "[show]\nscores = ['ar_loss']\n"
    )
    found = amm_jax.run_sweep(tmp_path / "sweep.toml", tmp_path / "out", progress=False)
    tables = (tmp_path / "out/tables.md").read_text()
    honest = [r for r in found["rows"] if (r["score"], r["against"]) == ("ar_loss", "clean")]
    for row, epsilon in zip(honest, ("1/255", "64/255"), strict=True):
        assert f"| clean | 0/255, calibrated at {epsilon} | {row['auc']:.3f} |" in tables
        assert row["leak_shown"] is None and "told apart without the model" in row["warnings"]
    assert len(found["warnings"]) == 2 and tables.count("told apart without the model (") == 2


def mitigations(overrides):
    """The config of each case."""
    plan = Sweep.read("mitigations", reading.parse_overrides(overrides))
    return {point["case"]: plan.cell(point)[0] for point in plan.points().values()}


def test_each_mitigation_differs_from_none_in_its_own_settings_alone(tmp_path):
    (tmp_path / "own.toml").write_text(
        "data.source = 'digits'\nmodel.name = 'cnn'\ntarget.path = 'model.pt'\n"
        "privacy.epsilon = 1\ntrain = { label_smoothing = 0.3, learning_rate = 0.02 }\n"
    )
    configs = mitigations({"base": tmp_path / "own.toml", "train.epochs": 16, "train.mixup": 0.4})
    assert configs["none"].target is None and configs["none"].train.learning_rate == 0.02
    none, *others = (reading.flatten(config.model_dump()) for config in configs.values())
    assert [{key: v for key, v in one.items() if v != none[key]} for one in others] == [
        {"train.weight_decay": 0.02},
        {"train.epochs": 2},
        {"train.label_smoothing": 0.1},
        {"train.mixup": 0.4},
        {"train.epochs": 8, "privacy.epsilon": 8},
    ]
    assert (none["train.label_smoothing"], none["privacy.epsilon"]) == (0, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"base": "", "data.source": "digits", "target.path": "m.pt"}, "Set model.name"),
        ({"train.function": "own:train", "case": "early stopping"}, "would change nothing"),
        ({"train.optimizer": "own:adam", "case": "weight decay"}, "would change nothing"),
        ({"case": "dropout"}, "Choose from none, weight decay"),
    ],
)
def test_a_case_that_would_mislead_is_refused(overrides, message):
    with pytest.raises(amm_jax.InputError, match=message):
        mitigations(overrides)


def test_the_cases_form_one_table_of_accuracy_and_leakage(small_file, small_run, tmp_path):
    cases = ["none", "label smoothing"]
    overrides = {"base": small_file, "case": cases, "references.steps": 0}
    found = amm_jax.run_sweep("mitigations", tmp_path, overrides, progress=False)
    rows = {(row["case"], row["score"]): row for row in found["rows"]}
    lines = (tmp_path / "tables.md").read_text().splitlines()
    for case, line in zip(cases, lines[4:6], strict=True):
        row = rows[case, "combined"]
        keys = ("auc", "tpr_at_fpr_0.01", "train_accuracy", "test_accuracy")
        assert line.split(" | ")[:2] == [f"| {case}", row["changes"]]
        assert line.endswith(" | ".join(f"{row[key]:.3f}" for key in keys) + " |")
    # Smoothed members gather at one margin, which a threshold on the loss misses.
    assert rows[cases[1], "combined"]["auc"] > rows[cases[1], "loss"]["auc"] + 0.1
