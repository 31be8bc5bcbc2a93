import pytest

from amm_jax.report.answers import answers
from amm_jax.results import Results


def results_with(forged, defended, honest=0.8, shown=True):
    def row(score, against, auc):
        place = {"score": score, "against": against, "epsilon": 0.1 * (against != "clean")}
        sizes = {"positives": 9, "negatives": 9, "eer": 0.5, "error_area": 1 - auc}
        return place | sizes | {"auc": auc, "auc_ci": [auc - 0.02, auc + 0.02], "tpr_at_fpr": {}}

    worst = [row("loss", "mfa", forged), row("ar_loss", "mfa", defended)]
    return Results(
        format=1,
        version="0",
        leakage={"score": "loss", "shown": shown, "verdict": "", "reason": ""},
        metrics=[row("loss", "clean", honest), *worst],
        worst_case=worst,
        attacks=["loss"],
        hardened={"loss": "ar_loss"},
        featured={"against": "mfa", "epsilon": 0.1},
        setting={"data": "", "shadows": 0},
        calibration={"on_shadows": False, "rmia_a": 0.3},
        **{key: [] for key in ("detectors", "variants", "warnings", "notes", "left_out")},
    )


@pytest.mark.parametrize(
    ("figures", "verdicts"),
    [
        ((0.3, 0.51), ["Easily", "Nothing, at worst"]),
        ((0.3, 0.6), ["Easily", "Part of it"]),
        ((0.3, 0.75), ["Easily", "Most of it"]),
        ((0.62, 0.61), ["In part", "Nothing, at worst"]),
        ((0.79, 0.6), ["Not by these forgers", "Nothing to recover"]),
        ((0.5, 0.5, 0.51), ["Not by these forgers", "Nothing to recover"]),
        ((0.49, 0.5, 0.49, False), ["No verdict", "No verdict"]),
        ((0.2, 0.5, 0.8, None), ["No verdict", "No verdict"]),
    ],
)
def test_a_forger_and_a_defence_are_credited_only_for_what_they_change(figures, verdicts):
    assert [answer.verdict for answer in answers(results_with(*figures))[1:]] == verdicts
