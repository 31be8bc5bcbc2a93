"""What results.json holds, typed. docs/api.md describes it."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from amm_jax.forgery.forger import Forger, Side
from amm_jax.forgery.threat import THREATS

HONEST = "clean"
Interval = tuple[float, float]


class Condition(NamedTuple):
    """What was done to the records before they were scored. By default, nothing."""

    forger: str = HONEST
    epsilon: float = 0.0
    variant: str = ""
    side: Side = "non_members"
    mixed: bool = False  # with as many honest non-members

    @classmethod
    def of(cls, forger: Forger, epsilon: float) -> "Condition":
        return cls(forger.name, epsilon, forger.variant, forger.side)

    @classmethod
    def parse(cls, label: str, epsilon: float = 0.0) -> "Condition":
        """From a `label`, as users write it and as files hold it."""
        forger, _, variant = label.removeprefix("mix:").partition("@")
        return cls(forger, epsilon, variant, mixed=label.startswith("mix:"))

    @property
    def name(self) -> str:
        return f"mix:{self.forger}" if self.mixed else self.forger

    @property
    def label(self) -> str:
        return f"{self.name}@{self.variant}" if self.variant else self.name


class Part(BaseModel):
    """Fields are attributes, and also items as in the file. One that is not set is not written."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True
    )

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def __getitem__(self, key: str) -> Any:
        return self.as_dict()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.as_dict()


class Estimate(Part):
    auc: float
    auc_ci: Interval


class Row(Estimate):
    """One score under one condition. Members are the positives."""

    score: str
    against: str
    epsilon: float
    error_area: float
    eer: float
    tpr_at_fpr: dict[str, float | None]
    positives: int
    negatives: int
    auc_confident: float | None = None  # of a detector, among confident records
    variant: str | None = None

    @property
    def condition(self) -> Condition:
        return Condition.parse(self.against, self.epsilon)


class WorstCase(Estimate):
    score: str
    against: str
    epsilon: float


class ClassRow(Estimate):
    name: str = Field(serialization_alias="class", validation_alias="class")


class Leakage(Part):
    score: str  # the headline attack
    shown: bool | None  # None is "no verdict"
    verdict: str
    reason: str
    p_value: float | None = None  # of "no attack does better than chance"
    auc: float | None = None
    auc_ci: Interval | None = None
    tpr_at_fpr: dict[str, float | None] = {}


class Gate(Part):
    limit: float  # of the headline attack's TPR at 1% FPR
    passed: bool
    reason: str


class ModelRow(Part):
    name: str
    train_accuracy: float | None
    test_accuracy: float | None
    train_margin: float | None


class Mitigations(Part):
    """What the recipe did against leakage."""

    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    mixup: float = 0.0
    dp_sgd: bool = False

    @property
    def names(self) -> list[str]:
        used = {
            f"weight decay {self.weight_decay:g}": self.weight_decay,
            f"label smoothing {self.label_smoothing:g}": self.label_smoothing,
            f"mixup {self.mixup:g}": self.mixup,
            "DP-SGD": self.dp_sgd,
        }
        return [name for name, value in used.items() if value]


class Promise(Part):
    """What DP-SGD guarantees for the target, if one training record is added or removed."""

    epsilon: float
    noise_multiplier: float
    clip_norm: float
    sampling_rate: float
    steps: int


class Canaries(Estimate):
    """The attack on mislabelled records, each of which was trained on if its own coin said so."""

    count: int
    planted: int  # in the target's training set
    tpr_at_fpr: dict[str, float | None]


class Privacy(Part):
    """Differential privacy. No ε here has to do with the forgers' pixel budget."""

    delta: float  # of the promise and of the bound
    promise: Promise | None = None  # if the audit trained the target with DP-SGD
    canaries: Canaries | None = None
    epsilon_lower_bound: float | None = None  # from the canaries; 0 proves nothing
    confidence: float | None = None  # with which the bound holds


class Setting(Part):
    """`score` knows only the first three."""

    data: str
    shadows: int
    records: int | None = None
    input_shape: list[int] | None = None
    classes: int | None = None
    model: str | None = None
    title: str | None = None
    digest: str | None = None  # of the audited model
    date: str | None = None  # of the audit, in UTC
    given_target: bool = False
    mitigations: Mitigations | None = None  # None unless the audit's recipe trained the target
    members: int | None = None
    population: int | None = None
    scored: tuple[int, int] | None = None
    forged: int = 0
    references: dict[str, int] = {}  # the models of each kind that were made from the target
    reference_steps: int = 0
    steps: int | None = None
    norm: str = "inf"
    precision: str | None = None
    seed: int | None = None
    hardware: str | None = None


class Flagged(Part):
    set: str
    epsilon: float
    share: float


class Mfd(Part):
    threshold: float
    false_alarms: float
    flagged: list[Flagged]


class Calibration(Part):
    on_shadows: bool
    rmia_a: float
    lam: dict[str, float] = Field({}, serialization_alias="lambda", validation_alias="lambda")
    mfd: Mfd | None = None


class Featured(Part):
    against: str
    epsilon: float


class MatchedConfidence(Part):
    margins: Interval
    member_log_norm: float
    forged_log_norm: float
    auc: float


class Collapse(Part):
    step: list[int]
    margin: list[float]
    log_norm: list[float]


class TheoremRow(Part):
    step: float
    share_lowered: float
    median_log_change: float


class Results(Part):
    format: int
    version: str
    leakage: Leakage
    gate: Gate | None = None
    privacy: Privacy | None = None  # with DP-SGD or canaries
    finished: bool = True  # False while only the leakage is known
    attacks: list[str]
    detectors: list[str]
    titles: dict[str, str] = {}  # of the scores
    hardened: dict[str, str] = {}  # each attack's AR-MIA form
    forgers: dict[str, str] = {}  # what each does
    metrics: list[Row]
    variants: list[Row]
    worst_case: list[WorstCase]
    best_attack: str | None = None
    by_class: list[ClassRow] = []
    setting: Setting
    models: list[ModelRow] = []
    calibration: Calibration
    warnings: list[str]
    notes: list[str]
    left_out: list[str]
    featured: Featured | None = None  # the forgery that the figures look at
    matched_confidence: list[MatchedConfidence] = []
    collapse: Collapse | None = None
    theorem_1: list[TheoremRow] = []

    def row(self, score: str, against: str = HONEST, epsilon: float | None = None) -> Row:
        """Without `epsilon`, the one at the largest."""
        rows = [
            row
            for row in (*self.metrics, *self.variants)
            if (row.score, row.against) == (score, against) and epsilon in (None, row.epsilon)
        ]
        if not rows:
            raise KeyError(f"There is no row for {score} against {against}.")
        return max(rows, key=lambda row: row.epsilon)

    def title(self, score: str) -> str:
        return self.titles.get(score, score)

    def budget(self, epsilon: float) -> str:
        return THREATS[self.setting.norm].label(epsilon)
