"""Measures `verify`'s error rates on a finished run, for single claims and for collections.

    python scripts/check_verify.py RUN [--records 1000] [--methods ...] [--levels 6 16] [--steps N]

The false claims are spare records of the run, which take no part in calibration where there
are 25,000 or more. Those that a claimant chooses carry the target's own label. Only the first
alteration is one that `verify` was calibrated on. Collections are drawn from each kind.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, rotate
from sklearn.datasets import load_digits

from amm_jax.data import labels, pixels
from amm_jax.data.dataset import numbered
from amm_jax.data.split import make_split
from amm_jax.jobs.forge import forger_of
from amm_jax.jobs.verify import examiner_of, queries_of
from amm_jax.progress import Progress
from amm_jax.runtime import job
from amm_jax.scores.attacks import queries
from amm_jax.stages import claims, collection
from amm_jax.stages.forge import Attempt
from amm_jax.stages.load import read_data
from amm_jax.stages.measure import ask
from amm_jax.stages.queries import Queries
from amm_jax.stages.screen import Evidence, Examiner
from amm_jax.stages.stored import FinishedAudit
from amm_jax.stages.user_code import UserCode

RATE, DRAWS = 0.01, 100
ALTERATIONS = {
    "upside down": lambda x, _: x[:, ::-1],
    "transposed": lambda x, _: x.swapaxes(1, 2),
    "rotated by 25°": lambda x, _: rotate(x, 25, (1, 2), reshape=False, order=1),
    "blurred": lambda x, _: gaussian_filter(x, (0, 1, 1, 0)),
    "darkened": lambda x, _: x // 2,
    "noise": lambda x, rng: rng.integers(0, 256, x.shape, np.uint8),
}


def _claims(
    audit: FinishedAudit, examiner: Examiner, options: argparse.Namespace
) -> dict[str, Queries]:
    config, forging, count = audit.config, examiner.forging, options.records
    data = labels.resolve(read_data(config.data, pixels.Format()))
    split = make_split(data, config.seed, config.data.train_size, config.data.population)

    def own_label(images: np.ndarray) -> Queries:
        unlabelled = numbered(images, np.zeros(len(images), np.int32), "claims")
        return examiner.under_own_label(queries_of(audit.stored, forging.models, unlabelled))

    def margins(model: object, some: Queries) -> np.ndarray:
        return ask(forging.runner, queries(1, False, 0), model, some)["margins"][:, 0]

    rows = split.spare[2000 : 2000 + 10 * count] if len(split.spare) > 4000 else split.spare
    spare = Queries.of(data, rows)
    honest = spare.first(count)
    own = examiner.under_own_label(spare)
    wrong = own.take(np.flatnonzero(own.labels != spare.labels)[:count])
    found = {"members": Queries.of(data, split.members[-count:]), "honest": honest}
    found["honest, of one class"] = spare.take(np.flatnonzero(spare.labels == spare.labels[0]))
    distances = np.square(spare.images[:] - spare.images[:1].astype(np.float32)).sum((1, 2, 3))
    found["honest, of one style"] = spare.take(np.argsort(distances)[: count // 3])
    found["misclassified"] = wrong
    gaps = margins(forging.models.target, spare) - margins(forging.models.forger_shadows[0], spare)
    found["picked, one in 30"] = spare.take(np.argsort(-gaps)[: len(spare) // 30])
    rng = np.random.default_rng(0)
    found |= {name: own_label(f(honest.images[:], rng)) for name, f in ALTERATIONS.items()}
    if config.data.source != "digits":
        size, channels = data.input_shape[:2], data.input_shape[2]
        digits = np.rint(load_digits().images[:count] * 255 / 16).astype(np.uint8)
        fitted = [pixels.fit(Image.fromarray(x), size, channels, pixels.Format()) for x in digits]
        found["handwritten digits"] = own_label(np.stack(fitted))

    def forged(method: str, epsilon: float, originals: Queries) -> Queries:
        attempt = Attempt(forger_of(audit, method), epsilon, originals)
        return forging.forge(attempt, options.steps or config.forge.steps)

    epsilon = max(config.forge.epsilon)
    found |= {method: forged(method, epsilon, honest) for method in options.methods}
    found["score_aware on misclassified"] = forged("score_aware", epsilon, wrong)
    for levels in options.levels:
        found[f"score_aware at {levels}/255"] = forged("score_aware", levels / 255, honest)
    return found


def _row(audit: FinishedAudit, evidence: Evidence, sizes: list[int]) -> list[float]:
    stored, screen = audit.stored, audit.stored.screen
    verdicts = claims.judge(stored, screen, evidence, RATE).verdict
    shares = [(verdicts == one).mean() for one in (claims.EVIDENCE, claims.FORGED, claims.UNLIKE)]
    rng = np.random.default_rng(0)
    for size in sizes:
        draws = (rng.permutation(len(verdicts))[:size] for _ in range(DRAWS))
        judged = [
            collection.judge(stored, screen, evidence.take(rows), np.arange(len(rows)), RATE)
            for rows in draws
        ]
        shares.append(np.mean([one.p_value_if_honest <= RATE for one in judged]))
        shares.append(np.mean([one.p_value <= RATE for one in judged]))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--methods", nargs="*", default=["mfa", "eot_matched", "score_aware"])
    parser.add_argument("--levels", nargs="*", type=int, default=[6, 16])
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 800])
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    log = Progress(True)
    job.begin(log)
    audit = FinishedAudit(options.run, UserCode(), log)
    examiner = examiner_of(audit)
    sets = _claims(audit, examiner, options)
    found = examiner.examine(audit.stored.screen.gates, list(sets.values()), "the claims")
    columns = ["claims", "count", "evidence", "looks forged", "unlike"]
    columns += [f"{size}: {p}" for size in options.sizes for p in ("if honest", "against forgers")]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for name, evidence in zip(sets, found, strict=True):
        shares = " | ".join(f"{share:.1%}" for share in _row(audit, evidence, options.sizes))
        print(f"| {name} | {len(evidence.robust):,} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
