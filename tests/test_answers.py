"""What the report and the terminal say, from results that are made up here."""

import html.parser

import numpy as np
import pytest

from amm_jax.report import answers, figures, overview, tables, terminal
from amm_jax.report import html as report
from amm_jax.report.findings import Findings, Records
from amm_jax.report.next_steps import next_steps
from amm_jax.results import Results
from amm_jax.runtime.folder import REPORT_FILES
from amm_jax.runtime.job import claimed
from amm_jax.stages import publish

SETTING = {"data": "shirts", "shadows": 4, "model": "cnn", "members": 900, "scored": [900, 900]}
PRIVACY = {
    "delta": 1e-5,
    "promise": {
        "epsilon": 7.991,
        "noise_multiplier": 1.1,
        "clip_norm": 1.0,
        "sampling_rate": 0.1,
        "steps": 400,
    },
    "canaries": {
        "count": 200,
        "planted": 97,
        "auc": 0.9,
        "auc_ci": [0.85, 0.94],
        "tpr_at_fpr": {"0.01": 0.4},
    },
    "epsilon_lower_bound": 1.999,
    "confidence": 0.95,
}


def row(score, against, auc, tpr=0.1, size=900):
    place = {"score": score, "against": against, "epsilon": 4 / 255 * (against != "clean")}
    sizes = {"positives": size, "negatives": size, "eer": 0.5, "error_area": 1 - auc}
    rates = {"0.01": tpr, "0.001": None}
    return place | sizes | {"auc": auc, "auc_ci": [auc - 0.02, auc + 0.02], "tpr_at_fpr": rates}


def results_with(forged=0.3, defended=0.6, honest=0.8, shown=True, weak=0.6, size=900, **parts):
    """Its scores and its forger are none of the built-in ones."""
    worst = [row("top", "sly", forged), row("weak", "sly", weak), row("guard", "sly", defended)]
    worst.append(row("ar_weak", "sly", 0.2))
    clean = [row("weak", "clean", 0.6, 0.02), row("top", "clean", honest, 0.2, size)]
    clean += [row("guard", "clean", 0.7, 0.15), row("ar_weak", "clean", 0.55, 0.03)]
    fields = {
        "format": 1,
        "version": "0",
        "leakage": {"score": "top", "shown": shown, "verdict": "A lot", "reason": "Why."},
        "metrics": [*clean, *worst],
        "worst_case": worst,
        "attacks": ["weak", "top"],
        "hardened": {"weak": "ar_weak"},
        "featured": {"against": "sly", "epsilon": 4 / 255},
        "setting": SETTING,
        "calibration": {"on_shadows": False, "rmia_a": 0.3},
        **{key: [] for key in ("detectors", "variants", "warnings", "notes", "left_out")},
    }
    return Results(**fields | parts)


def findings_of(results, name="a"):
    scores = dict.fromkeys(results.attacks, np.arange(40.0))
    names = np.array([name] * 40)
    records = Records(names, names, np.arange(40) % 2 == 1, scores)
    return Findings(results, records, records.trials())


class Page(html.parser.HTMLParser):
    def __init__(self, results, name="a"):
        super().__init__()
        self.tags, self.links, self.ids, self.text = [], [], [], ""
        self.feed(report.render(findings_of(results, name), {}, show_ids=True))
        self.text = " ".join(self.text.split())
        self.first_screen = self.text.partition("For the expert")[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("href", "src")]
        self.ids += [value for key, value in attributes if key == "id"]
        self.text += " " * (tag in ("td", "dd"))

    def handle_data(self, data):
        self.text += data


def printed(results, capsys):
    terminal.summarise(results, "report.html")
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("figures", "verdicts"),
    [
        ((0.3, 0.51), ["Easily", "No defence helps against the worst"]),
        ((0.3, 0.6), ["Easily", "In part"]),
        ((0.3, 0.75), ["Easily", "Mostly"]),
        ((0.62, 0.61), ["In part", "No defence helps against the worst"]),
        ((0.79, 0.6), ["Not by these forgers", "No defence was needed"]),
        ((0.79, 0.6, 0.8, True, 0.1), ["Against some attacks", "No defence was needed"]),
        ((0.5, 0.5, 0.51), ["Not by these forgers", "No defence was needed"]),
        ((0.49, 0.5, 0.49, False), ["No verdict", "No verdict"]),
        ((0.2, 0.5, 0.8, None), ["No verdict", "No verdict"]),
    ],
)
def test_a_forger_and_a_defence_are_credited_only_for_what_they_change(figures, verdicts):
    results = results_with(*figures)
    assert [answers.forgery(results).verdict, answers.defence(results).verdict] == verdicts


def test_the_headline_attack_s_worst_case_is_doubted_until_a_forger_aims_at_it():
    assert "may take it lower" in answers.forgery(results_with(0.7)).text
    aimed = results_with(0.7, variants=[row("top", "score_aware@top", 0.7)])
    assert "may take it lower" not in answers.forgery(aimed).text


def test_a_defence_s_cost_stands_beside_its_gain():
    guard, hardened = tables.trades(results_with())
    assert (guard.gain, guard.cost) == pytest.approx((0.3, 0.05))
    assert (hardened.gain, hardened.cost) == pytest.approx((-0.4, -0.01))
    text = Page(results_with()).text
    assert "guard +0.30 0.30 → 0.60 5.0 points 20.0% → 15.0% 0.30 → 0.60 top" in text
    assert "ar_weak -0.40 0.60 → 0.20 none 2.0% → 3.0% 0.60 → 0.20 weak" in text


def test_the_first_screen_is_for_a_manager_and_credits_no_defence(capsys):
    described = {"digest": "0123456789abcdef", "date": "2027-01-04", "mitigations": {"mixup": 0.2}}
    results = results_with(
        defended=0.75,
        setting=SETTING | described,
        models=[{"name": "t", "train_accuracy": 1, "test_accuracy": 0.85, "train_margin": 1}],
        gate={"limit": 0.05, "passed": False, "reason": "Over."},
        warnings=["Unlike."],
    )
    page = Page(results)
    said = printed(results, capsys)
    expected = ["cnn on shirts", "0123456789ab", "2027-01-04", "85.0% on non-members", "mixup 0.2"]
    for part in [*expected, "A lot", "With caution", "Unlike.", "Over.", "sweep mitigations"]:
        assert part in page.first_screen and part in said
    assert "Mostly" in page.text and "Mostly" not in page.first_screen
    assert answers.NO_CURE in page.text and answers.NO_CURE in said
    assert page.ids == ["leakage", "at-risk", "forgery", "defence", "method"]
    assert {link.removeprefix("#") for link in page.links} == set(page.ids)


def test_a_forger_need_have_no_row_for_a_detector():
    rows = [*results_with().metrics, row("nose", "clean", 0.61)]
    assert "nose detector 0.61" in Page(results_with(metrics=rows, detectors=["nose"])).text


def test_a_given_model_s_title_is_no_folder_s_name():
    given = SETTING | {"data": "members", "given_target": True}
    assert overview.title(results_with(setting=given)) == "Membership audit of cnn"
    assert overview.title(results_with(setting=given | {"title": "Shirts 2"})) == "Shirts 2"


@pytest.mark.parametrize(
    ("parts", "actions"),
    [
        ({}, "Reduce Look Test Gate"),
        ({"setting": SETTING | {"shadows": 0}}, "Reduce Look Learn Test Gate"),
        ({"setting": {"data": "s.npz", "shadows": 4}}, "Reduce Look Learn"),
        ({"privacy": PRIVACY, "gate": {"limit": 1, "passed": True, "reason": ""}}, "Reduce Look"),
        ({"shown": False}, "Test Gate"),
        ({"shown": False, "size": 50}, "Give Test Gate"),
        ({"shown": False, "privacy": PRIVACY}, "Reduce Gate"),
        ({"shown": False, "warnings": ["?"]}, "Mend Test Gate"),
        ({"shown": None, "warnings": ["?"]}, "Mend"),
        ({"shown": None, "honest": 0.3}, "Check"),
        ({"shown": None, "size": 5}, "Give"),
        ({"shown": None, "metrics": [], "worst_case": [], "featured": None}, "Say"),
    ],
)
def test_the_next_steps_follow_from_what_was_found(parts, actions):
    results = results_with(**parts)
    steps = next_steps(results)
    assert [step.action.split()[0] for step in steps] == actions.split()
    assert all(step.text in Page(results).first_screen for step in steps)


def test_no_epsilon_can_be_taken_for_the_other(capsys):
    assert "ε" not in Page(results_with()).text + printed(results_with(), capsys)
    results = results_with(privacy=PRIVACY)
    for text in (Page(results).text, printed(results, capsys)):
        assert text.count("ε") == text.lower().count("privacy ε") > 0
        assert "At least 1.99, with 95% confidence (δ = 1e-05)" in text and "At most 8," in text
        assert "finds 40.0% at 1% false alarms" in text and "pixel budget of 4/255" in text


def test_a_bound_of_0_is_not_called_private():
    results = results_with(privacy=PRIVACY | {"epsilon_lower_bound": 0.0, "promise": None})
    assert "proves nothing" in Page(results).first_screen


def test_canaries_that_leak_qualify_a_finding_of_no_leak():
    assert overview.trust(results_with(shown=False)).verdict == "Only for these attacks"
    with_canaries = results_with(shown=False, privacy=PRIVACY)
    assert overview.trust(with_canaries).verdict == "Only for ordinary records"


def test_users_text_stays_text():
    text = '"><script>{{ 7 * 7 }}</script>'
    results = results_with(
        setting=SETTING | dict.fromkeys(("title", "data", "model"), text),
        titles=dict.fromkeys(("top", "guard"), text),
        forgers={"sly": text},
        by_class=[{"name": text, "auc": 0.5, "auc_ci": [0.4, 0.6]}],
        **{key: [text] for key in ("warnings", "notes", "left_out")},
    )
    page = Page(results, name=text)
    assert "script" not in page.tags and text in page.first_screen
    assert "<script>" not in report.summary(results)


def test_figures_are_drawn_once_and_an_earlier_run_s_do_not_stay(tmp_path):
    def written(**parts):
        with claimed(tmp_path, REPORT_FILES) as folder:
            publish.write_report(folder, findings_of(results_with(**parts)))
        return {path.stem for path in tmp_path.glob("figures/*")}

    assert written() == {"roc", "worst_case"} < set(figures.FIGURES)
    assert written(finished=False, featured=None) == set()
    assert "had not ended" in (tmp_path / "report.html").read_text()
