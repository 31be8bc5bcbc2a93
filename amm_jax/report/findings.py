"""What a report is made from."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8

Scores = dict[str, Float[np.ndarray, " _"]]

_TITLES = {
    "loss": "Loss",
    "attack_r": "Attack R",
    "lira_online": "LiRA online",
    "lira_offline": "LiRA offline",
    "rmia": "RMIA",
    "rmia_online": "RMIA online",
    "mfd": "MFD",
    "mahalanobis": "Mahalanobis",
    "lid": "LID",
    "robust": "Robust",
    "robust_logits": "Robust, logits only",
    "imprint": "Imprint",
}


def title(score: str) -> str:
    return f"AR-{title(score[3:])}" if score.startswith("ar_") else _TITLES.get(score, score)


def in_levels(epsilon: float) -> str:
    return f"{epsilon * 255:.3g}/255"


class Trial(NamedTuple):
    """Members against one set of negatives."""

    against: str
    epsilon: float
    members: Scores
    negatives: Scores
    member_margins: Float[np.ndarray, " _"] | None = None
    margins: Float[np.ndarray, " _"] | None = None


class Records(NamedTuple):
    ids: Shaped[np.ndarray, " n"]
    labels: Shaped[np.ndarray, " n"] | None
    is_member: Bool[np.ndarray, " n"] | None
    scores: Scores


class Findings(NamedTuple):
    results: dict[str, Any]  # as in results.json
    records: Records
    trials: list[Trial]
    examples: tuple[UInt8[np.ndarray, "k h w c"], UInt8[np.ndarray, "k h w c"]] | None = None
    embedding: dict[str, Float[np.ndarray, "_ 2"]] | None = None

    def trial(self, against: str, epsilon: float) -> Trial:
        return next(t for t in self.trials if (t.against, t.epsilon) == (against, epsilon))
