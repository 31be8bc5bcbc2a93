import pytest

from amm_jax.report.answers import answers


@pytest.mark.parametrize(
    ("forged", "defended", "verdicts"),
    [
        (0.3, 0.51, ["A lot", "Easily", "Nothing, at worst"]),
        (0.3, 0.6, ["A lot", "Easily", "Part of it"]),
        (0.3, 0.75, ["A lot", "Easily", "Most of it"]),
        (0.62, 0.61, ["A lot", "In part", "Nothing, at worst"]),
    ],
)
def test_a_defence_is_credited_only_for_what_it_adds(forged, defended, verdicts):
    def row(score, against, auc):
        place = {"score": score, "against": against, "epsilon": 0.1 * (against != "clean")}
        return place | {
            "auc": auc,
            "auc_ci": [auc - 0.02, auc + 0.02],
            "tpr_at_fpr": {"0.01": None},
        }

    worst = [row("loss", "mfa", forged), row("ar_loss", "mfa", defended)]
    results = {
        "metrics": [row("loss", "clean", 0.8), *worst],
        "worst_case": worst,
        "attacks": ["loss"],
        "best_attack": "loss",
        "featured": {"against": "mfa", "epsilon": 0.1},
        "setting": {"shadows": 0},
    }
    assert [answer.verdict for answer in answers(results)] == verdicts
