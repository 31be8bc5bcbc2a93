"""The main job: load, plan and train; report the leakage; then forge, defend and report again."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from amm_jax.config import Config, ConfigSource, load_config
from amm_jax.config.reading import to_toml
from amm_jax.forgery.catalogue import MFA
from amm_jax.forgery.forger import Forger
from amm_jax.progress import Progress
from amm_jax.report.findings import Findings, Pictures, Trial
from amm_jax.results import Results
from amm_jax.runtime.folder import AUDIT_FILES, CONFIG, Location, RunFolder
from amm_jax.runtime.job import begin, claimed
from amm_jax.runtime.runner import Runner
from amm_jax.scores.combined import COMBINED
from amm_jax.scores.robust import ROBUST
from amm_jax.scores.score import Examples, Fitted, needs_of
from amm_jax.stages import (
    best_of_all,
    calibrate,
    canaries,
    checks,
    describe,
    evaluate,
    forge,
    publish,
    references,
    stored,
)
from amm_jax.stages.diagnose import Diagnosis, diagnose
from amm_jax.stages.load import Inputs, load
from amm_jax.stages.measure import honest_examples, measure
from amm_jax.stages.own_training import OwnTraining
from amm_jax.stages.plan import Means, Plan, make_plan
from amm_jax.stages.queries import Sample
from amm_jax.stages.screen import Examiner, Screen
from amm_jax.stages.setup_checks import check_target
from amm_jax.stages.train import Ensemble, Training, orders
from amm_jax.stages.user_code import UserCode


def audit(config: Config, code: UserCode, folder: RunFolder, progress: Progress) -> Results:
    code = code.with_config(config)
    inputs = load(config, code, folder, progress)
    check_target(config, inputs, progress)
    augmentation = references.augmentation(config, inputs)
    plan = make_plan(config, code, Means.of(inputs, augmentation))
    training = Training(config, code, inputs, folder, progress)
    if isinstance(inputs.making, OwnTraining):  # the plan may have counted on gradients
        inputs = training.examined(inputs.making, orders(inputs, plan))
        plan = make_plan(config, code, Means.of(inputs, augmentation))
    models = training.ensemble(orders(inputs, plan))
    runner = Runner(folder, progress, inputs.data.input_shape, models.target, config.run.batch_size)
    maker = references.Maker(config, folder, runner, inputs.data, inputs.split, augmentation)
    models = models._replace(references=maker.make(models))
    sample = Sample.of(inputs.data, inputs.split, config.data.evaluate)
    steps = _Steps(config, code, inputs, training, models, runner, sample, folder)

    attacks = plan.leakage_only()
    examples = steps.calibrate(attacks, {})
    checked = checks.check(inputs.data, inputs.split, models, sample, examples.records)
    trials = evaluate.trials(attacks.scores, examples, sample, [])
    steps.store(stored.ForClaims(), trials)
    leakage = steps.report(attacks, examples, trials, checked, Diagnosis(), Pictures()).leakage
    progress.say(f"How much does the model leak? {leakage.verdict}. {leakage.reason}")

    examples = steps.calibrate(plan, examples.fitted)
    aims = calibrate.aims(plan.scores, examples) if plan.forger_shadows else {}
    members = None
    if inputs.has_gradients:
        members = forge.profile(runner, config, models, sample.side("members"))
    forging = forge.Forging(runner, config, models, members, plan.secret)
    attempts = forge.attempts(config, plan.forgers, aims, sample)
    forgeries = forging.forge_and_measure(attempts, needs_of(plan.scores), config.forge.steps)
    trials = evaluate.trials(plan.scores, examples, sample, forgeries)
    best = best_of_all.trials(
        forging, examples.fitted, sample.side("non_members"), forgeries, trials
    )
    screen = steps.screen(forging, examples, forgeries)
    steps.store(stored.ForClaims(members, aims, plan.secret, screen), trials + best)
    trials = steps.by_the_paper_s_protocol(plan, examples, forgeries, trials) + best
    diagnosis, pictures = diagnose(forging, sample, forgeries, trials, inputs.data.public)
    return steps.report(plan, examples, trials, checked, diagnosis, pictures)


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The longer steps of `audit`, most of which it takes twice."""

    config: Config
    code: UserCode
    inputs: Inputs
    training: Training
    models: Ensemble
    runner: Runner
    sample: Sample
    folder: RunFolder

    def calibrate(self, plan: Plan, fitted: Fitted) -> Examples:
        records, population = self.sample.records, self.sample.population
        examples = honest_examples(self.runner, self.models, plan.scores, records, population)
        rehearsal = None
        if plan.calibrates:
            count = self.config.defence.records
            rehearsal = calibrate.Rehearsal.of(self.models, self.inputs.data, population, count)
        examples = examples._replace(fitted=fitted)
        return calibrate.calibrate(
            self.runner, self.config, plan.scores, rehearsal, examples, plan.secret
        )

    def screen(
        self, forging: forge.Forging, examples: Examples, forgeries: list[forge.Forged]
    ) -> Screen | None:
        if forging.probing is None:
            return None
        examiner = Examiner(forging, examples.fitted[ROBUST])
        members = self.sample.side("members")
        return examiner.prepare(self.inputs.data, self.inputs.split, members, forgeries)

    def by_the_paper_s_protocol(
        self, plan: Plan, examples: Examples, forgeries: list[forge.Forged], trials: list[Trial]
    ) -> list[Trial]:
        """Shadows that train on the queries as received, where asked for, and MFA's mix."""
        scored, mixes = [trials[0]], []
        for forged, trial in zip(forgeries, trials[1:], strict=True):
            honest = trials[0]
            if forged.condition.forger in self.config.shadows.retrain_on:
                honest, trial = self._with_retrained_shadows(plan, examples, forged)
            scored.append(trial)
            if forged.condition.forger == MFA.name:
                mixes.append(evaluate.mixed(honest, trial))
        return scored + mixes

    def _with_retrained_shadows(
        self, plan: Plan, examples: Examples, forged: forge.Forged
    ) -> list[Trial]:
        wanted = [o._replace(forged=forged.queries) for o in orders(self.inputs, plan).shadows]
        models = self.models._replace(shadows=self.training.obtain(wanted))
        records, population = self.sample.records, self.sample.population
        again = honest_examples(self.runner, models, plan.scores, records, population)
        needs = needs_of(plan.scores)
        (measured,) = measure(self.runner, models, needs, [forged.queries], "retrained shadows")
        again = again._replace(fitted=examples.fitted)
        return evaluate.trials(
            plan.scores, again, self.sample, [forged._replace(measured=measured)]
        )

    def privacy(self, plan: Plan, examples: Examples) -> canaries.Assessed:
        (attack,) = (score for score in plan.scores if score.name == COMBINED)
        found = canaries.scores(self.runner, self.inputs, self.models, attack, examples)
        return canaries.assess(self.config, self.inputs, self.training.promise, found)

    def store(self, for_claims: stored.ForClaims, trials: list[Trial]) -> None:
        header = stored.header(self.config, self.code, self.inputs, self.models)
        stored.write(self.folder, header, self.inputs.data, self.models, for_claims, trials)
        self.folder.write(CONFIG, to_toml(self.config))

    def report(
        self,
        plan: Plan,
        examples: Examples,
        trials: list[Trial],
        checked: checks.Checked,
        diagnosis: Diagnosis,
        pictures: Pictures,
    ) -> Results:
        config, data = self.config, self.inputs.data
        records = describe.records_of(data, self.sample, trials[0])
        assessed = self.privacy(plan, examples)
        forgers = {forger.name: forger.description for forger in plan.forgers}
        if any(trial.condition.forger == best_of_all.NAME for trial in trials):
            forgers[best_of_all.NAME] = best_of_all.DESCRIPTION
        results = describe.results(
            plan.scores,
            records,
            trials,
            checked.doubts,
            config.report.fail_above,
            finished=plan.whole,
            forgers=forgers,
            setting=describe.setting(
                config, self.inputs, plan, self.models, self.sample, self.training.mitigations
            ),
            models=checked.models,
            calibration=describe.calibration(
                plan.scores, examples.fitted, plan.calibrates, trials, config.defence.false_alarms
            ),
            privacy=assessed.privacy,
            warnings=checked.warnings + assessed.warnings,
            notes=checked.notes + assessed.notes,
            left_out=plan.left_out + assessed.left_out,
            **diagnosis._asdict(),
        )
        with self.runner.progress.task("Writing the report", 1):
            publish.write_split(self.folder, data, self.inputs.split, self.sample)
            publish.write_signals(self.folder, examples, self.sample, records)
            findings = Findings(results, records, trials, pictures)
            publish.write_report(self.folder, findings, config.report.ids)
        return results


def run_audit(
    config: ConfigSource = "demo",
    out: Location = "runs/audit",
    *,
    target: Any = None,
    architecture: Any = None,
    optimizer: Any = None,
    attacks: Mapping[str, Callable[..., Any]] | None = None,
    forgers: Mapping[str, Callable[..., Any] | Forger] | None = None,
    detectors: Mapping[str, Callable[..., Any]] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Audits a model, writes the run folder `out`, and returns what its results.json holds.

    `config` is a preset's name, a TOML file, a mapping or a `Config`. The keyword arguments add
    the user's own code; docs/api.md gives their signatures.
    """
    settings = load_config(config)
    code = UserCode(target, architecture, optimizer, attacks or {}, forgers or {}, detectors or {})
    log = Progress(progress)
    begin(log)
    with claimed(out, AUDIT_FILES) as folder:
        return audit(settings, code, folder, log).as_dict()
