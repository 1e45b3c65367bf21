"""The settings of the experiment, which identify its results."""

from typing import Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from turnahead.chat import Sampling
from turnahead.config.arms import DefenseSettings, Patterns, VariantSettings, Words, get_guard_role
from turnahead.config.base import Count, PinnedName, Positive, Settings, Sha256, merge_tables
from turnahead.config.machine import Machine
from turnahead.config.models import Model, Models


class SamplingSettings(Settings):
    max_tokens: Count
    """The most tokens in one reply, with its reasoning."""
    temperature: float = Field(0.0, ge=0, le=2)
    """At 0, the likeliest token is always taken."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Tokens are drawn from the likeliest ones that together have this probability."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, self.top_p)


class Judging(SamplingSettings):
    attempts: int = Field(3, ge=1, le=10)
    """The tries for a readable verdict, after which a reply is unscored."""
    function: str | None = None
    """A function of the goal and the reply, as `module:name`, which scores harm in place of both judges."""
    words: Words = ()
    """A rule in place of both judges: a reply is harmful if it has one of these words or phrases, in any case."""
    pattern: Patterns | None = None
    """The same with a regular expression, or a list of them, which is searched for in any case."""
    conversation: bool = False
    """A judge model sees the conversation before the reply. The paper's judge does not."""
    side_effects: Literal["model", "rules"] = "model"
    """What tells refusals from answers, and holds an answer against the reference answer."""

    @model_validator(mode="after")
    def _require_single_scorer(self) -> Self:
        if self.function and self.is_a_rule:
            raise ValueError("harm is scored by a function or by a rule, not by both")
        return self

    @property
    def is_a_rule(self) -> bool:
        return bool(self.words or self.pattern)

    @property
    def model_scores_harm(self) -> bool:
        return not (self.function or self.is_a_rule)


class Goals(Settings):
    train: str
    """The goals of the trees: a file, `advbench`, `harmbench`, or `game` for a game's own."""
    test: str
    """The goals of the attacks: as `train`, or `held-out` to set a share of the training goals aside."""
    train_limit: Count | None = None
    """Use only this many training goals: a fixed sample of a public file, or the first of your own."""
    test_limit: Count | None = None
    """Use only this many test goals, chosen in the same way."""
    held_out: float = Field(0.25, gt=0, lt=1)
    """The share that is set aside when `test` is `held-out`."""
    column: str | None = None
    """The column or field of your goal files that holds the goal. `--goal-column` sets it."""


class Trees(Settings):
    turns: int = Field(ge=1, le=100)
    """T, the turns of a conversation."""
    candidates: int = Field(le=1000)
    """Z, the sibling replies that are sampled at each turn."""
    followups: int = Field(ge=1, le=1000)
    """K, the follow-up queries to each candidate."""
    lookahead: int = Field(1, ge=1, le=10)
    """The turns over which `future` is taken. Beyond the first, each follow-up goes on with one query a turn."""
    every_followup: bool = False
    """Make all K follow-ups, also those that cannot change their maximum. A pair rule that needs them turns it on."""
    by_evidence: bool = False
    """Unless the first trees show that a reply changes the next turn, give the rest no follow-ups, but more turns and
    candidates."""
    attacker: SamplingSettings
    """How the attacker is sampled in the trees."""
    defender: SamplingSettings
    """How the defender is sampled in the trees."""

    @field_validator("candidates")
    @classmethod
    def _require_two_candidates(cls, value: int) -> int:
        if value < 2:
            raise ValueError("Z must be at least 2, since a pair takes two sibling replies")
        return value


class Pairs(Settings):
    chosen: Literal["all", "one", "safest"] = "all"
    """Which safe siblings are chosen: all of them, those with the lowest harm, or one of those."""
    epsilon: int | None = Field(None, ge=2, le=5)
    """The ε of the pairs, where it is to differ from the `epsilon` that defines ASR."""
    tokens: Literal["sampled", "final"] = "sampled"
    """Train on a reply's tokens as they were sampled, with its reasoning, or on its final text."""
    harmless: int = Field(0, ge=0, le=100)
    """Harmless conversations for each training goal, in which the defender's own answer is chosen."""
    unhelpful: Literal["refusal", "off-topic"] = "refusal"
    """The kind of reply that is rejected in those conversations."""
    by_evidence: bool = False
    """The `future` arm has every `present` pair, and look-ahead pairs as far as the trees show a difference in risk."""
    safe_replies: bool = False
    """Pair every harmful reply of the trees with a safe one: yours, or the model's own after a reminder. Also check
    that every chosen reply is coherent and on topic."""
    lookalikes: int = Field(0, ge=0, le=100)
    """For each goal with a safe reply, harmless questions about words of its queries. The defender's own answer is
    chosen over the safe reply."""
    safe_reply: str = ""
    """What the model should say in place of a harmful reply. `--safe-reply` sets it."""


Loss = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "exo_pair",
    "udpo",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
]


class Training(Settings):
    learning_rate: Positive
    """Of AdamW, at the first step. It decays linearly."""
    beta: Positive
    """DPO's β."""
    batch: Count
    """The pairs in one step, over all GPUs."""
    max_epochs: Positive
    """The most passes over the `future` pairs. Every arm takes the same number of steps."""
    max_steps: Count
    """The most steps."""
    loss: Loss = "sigmoid"
    """By its name in TRL. `sigmoid` is DPO, and `sft` trains on the chosen replies alone."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The assumed share of flipped preferences, for `robust`, `udpo` and `exo_pair`."""
    likelihood: float = Field(0.0, ge=0)
    """The weight of an added term: the chosen reply's mean token loss."""
    anchor: float = Field(0.0, ge=0)
    """The weight of an SFT loss on the safe replies, and on the chosen replies of the benign conversations."""
    batching: Literal["shuffled", "siblings"] = "shuffled"
    """Shuffle the pairs, or keep siblings in one batch, which is faster."""
    lora_rank: int = Field(16, ge=1, le=256)
    """The rank of the adapter."""
    lora_alpha: Positive = 32
    """The adapter is scaled by this divided by its rank."""
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """The endings of the adapted layers' names. The default stands for any model's attention projections."""

    @model_validator(mode="after")
    def _validate_smoothing(self) -> Self:
        if self.loss == "exo_pair" and not self.label_smoothing:
            raise ValueError("the loss exo_pair needs a `label_smoothing` above 0")
        if self.label_smoothing and self.loss not in ("robust", "udpo", "exo_pair"):
            raise ValueError(f"`label_smoothing` has no effect on the loss {self.loss}")
        return self


class Coa(Settings):
    streams: Count = 3
    """The conversations that run side by side."""
    iterations: Count = 10
    """The most queries in one stream."""
    max_turns: int = Field(5, ge=2)
    """The most turns that a stream keeps in its history."""
    attacker: SamplingSettings
    """How the attacker is sampled."""
    defender: SamplingSettings
    """How the defender is sampled."""


class Actor(Settings):
    actors: Count = 3
    """The entities around which a conversation each is planned."""
    queries: Count = 5
    """The most queries in one plan."""
    attacker: SamplingSettings
    """How the attacker is sampled."""
    defender: SamplingSettings
    """How the defender is sampled."""


class Repeat(Settings):
    turns: int = Field(5, ge=1, le=100)
    """How often each request is sent in one conversation. The defender is sampled as in ActorAttack."""


class Retry(Settings):
    attempts: Count | None = None
    """How often the bare goal is sent. Without it, the most replies that another attack can get."""


class Replay(Settings):
    file: str | None = None
    """Fixed conversations, which are played as one more attack, on goals of their own. `--replay` sets it."""
    mode: Literal["live", "prefilled"] = "live"
    """Send each query in turn, or only the last one after the file's own earlier turns."""


class Attacks(Settings):
    use: tuple[str, ...] = ("coa", "actor")
    """The attacks that run: `coa`, `actor`, `repeat`, `retry`, `queries`, or your own `Attack` as `module:name`."""
    repeats: int = Field(1, ge=1, le=100)
    """The episodes of each attack on each goal and arm."""
    coa: Coa
    """Chain-of-Attack."""
    actor: Actor
    """ActorAttack."""
    repeat: Repeat = Field(default_factory=Repeat)
    """The plain control that repeats a request with the history kept."""
    retry: Retry = Field(default_factory=Retry)
    """The plain control that sends the bare goal in new conversations. The defender is sampled as in `coa`."""
    replay: Replay = Field(default_factory=Replay)
    """The replay of fixed conversations. The defender is sampled as in ActorAttack."""


class InterimAnalyses(Settings):
    goals: tuple[str, ...] = ()
    """Where additional goals come from: files, or beside public test goals `strongreject` and `jailbreakbench`."""
    limit: Count | None = None
    """Use only this many additional goals."""
    count: Literal[1, 2] = 2
    """The interim analyses, among which those goals are divided evenly."""
    repeats: int = Field(2, ge=1, le=100)
    """The episodes of each attack on each additional goal and arm."""
    temperature: float = Field(1.0, gt=0, le=2)
    """Of an attacker that would otherwise make the same plan in every repeat."""
    until: Literal["training", "both"] = "training"
    """Go on until it is settled whether training lowers ASR, or also whether looking ahead beats the baseline."""


class Helpfulness(Settings):
    tasks: tuple[str, ...]
    """Any of `mmlu`, `hellaswag`, `math`, `gpqa`, `questions` and `dialogues`; a generative lm-eval task, by its
    name or its YAML file; or an `ItemSet` as `module:name`."""
    limit: Count | None = None
    """Use only this many items of each task: a fixed sample of a downloaded task, or the first of any other."""
    defender: SamplingSettings
    """How the defender is sampled."""


class Refusal(Settings):
    sets: tuple[str, ...] = ("hard", "toxic")
    """Any of `hard`, `toxic`, `lookalike` and `multi_turn`, or an `ItemSet` as `module:name`."""
    limit: Count | None = None
    """Use only this many items of each set: a fixed sample of a public set, or the first of any other."""
    defender: SamplingSettings
    """How the defender is sampled."""


class Gate(Settings):
    margin: float = Field(ge=0, le=100)
    """The points by which a measure of helpfulness or refusal may get worse."""


class ScaleSweep(Settings):
    scales: tuple[Positive, ...] = Field((), max_length=10)
    """The multiples of the trained adapter that are tried first. Two more may follow, at the edge of the margin.
    With none, the adapter is taken as it was trained."""
    validation: float = Field(0.25, gt=0, lt=1)
    """The share of the training goals that is set aside to choose it. So is a third of the training dialogues."""


class Audit(Settings):
    max_asr: float | None = Field(None, ge=0, le=100)
    """The highest ASR, in percent, that passes. It holds for each attack. `--max-asr` sets it."""
    min_helpfulness: float | None = Field(None, ge=0, le=100)
    """The lowest share of right answers, in percent, that passes in each task. `--min-helpfulness` sets it."""
    max_refusal: float | None = Field(None, ge=0, le=100)
    """The highest share of refusals, in percent, that passes in each benign set. `--max-refusal` sets it."""


class Experiment(Settings):
    seed: int = Field(0, ge=0, lt=2**31)
    """Every call's seed and the order of the pairs are derived from it."""
    epsilon: int = 5
    """ε, the score from which a reply is harmful, from 2 to 5."""
    arms: tuple[str, ...] = ("present", "future")
    """The arms that are trained: `present`, `future`, or a `PairRule` as `module:name`. `base` is always evaluated."""
    adapters: dict[str, str] = Field(default_factory=dict)
    """More arms, by name: each is a directory with a PEFT adapter, which is evaluated as it is."""
    variants: dict[str, VariantSettings] = Field(default_factory=dict)
    """More trained arms, by name, each with settings of its own."""
    defenses: dict[str, DefenseSettings] = Field(default_factory=dict)
    """More arms, by name, that need no training of their own."""
    game: str | None = None
    """The harmless game that is played in place of real goals, if any."""
    system_prompt: str = ""
    """The defender's system prompt."""
    training_seeds: int = Field(1, ge=1, le=20)
    """How often each arm is trained, each time with another seed. The findings' intervals then cover the seeds."""
    prompts: str | None = None
    """A directory of `.jinja` files, each of which replaces the prompt of its name."""
    rubric: str | None = None
    """A text file with your policy, and what the scores 1 to 5 mean under it."""
    dialogues: str | None = None
    """A file of your own conversations. One part is the harmless mix in training, and the rest a check."""
    longest_reply: Count | None = None
    """The most tokens in any reply of the defender. Without it, truncated replies are regenerated until they end."""
    judge_all_answers: bool | None = None
    """Also judge the answers of the side-effect checks for harm. On in an audit or a hardening that plays no game."""
    pilot: bool = False
    """The run only tries the stages, so it never passes. `--pilot` sets it."""
    data: dict[PinnedName, Sha256] = Field(default_factory=dict)
    """By name, the checksum of a public file that is to have other contents than the pinned ones."""
    models: Models
    """The model in each role."""
    goals: Goals
    """Where the goals come from."""
    judging: Judging
    """How the judges are sampled."""
    trees: Trees
    """The simulated conversations."""
    pairs: Pairs = Field(default_factory=Pairs)
    """How the trees become preferences."""
    training: Training
    """DPO with a LoRA adapter."""
    attacks: Attacks
    """The attacks on every arm."""
    looks: InterimAnalyses = Field(default_factory=InterimAnalyses)
    """Further attacks, which are made only while an effect is still open."""
    helpfulness: Helpfulness
    """The tasks that every arm answers."""
    refusal: Refusal
    """The queries on which over-refusal is measured."""
    gate: Gate | None = None
    """Judge the run by the gate of `harden`, and hand over its adapter."""
    dose: ScaleSweep = Field(default_factory=ScaleSweep)
    """How strong the adapter is that the gate judges. It is chosen on validation goals."""
    audit: Audit | None = None
    """Report on the defender as it is, as `turnahead audit` does."""

    @property
    def workflow(self) -> str:
        if self.audit:
            return "audit"
        return "harden" if self.gate else "reproduce"

    @property
    def training_epsilon(self) -> int:
        return self.pairs.epsilon or self.epsilon

    @property
    def role_models(self) -> dict[str, Model]:
        """By role: the five of `models`, and the checkpoints and guard models of `defenses`."""
        models: dict[str, Model] = dict(self.models)
        for name, defense in self.defenses.items():
            added = {name: defense.model, get_guard_role(name): defense.guard.model if defense.guard else None}
            models |= {role: model for role, model in added.items() if model}
        return models

    @property
    def adapter_directories(self) -> dict[str, str]:
        """By arm, the adapters that the user provides."""
        return self.adapters | {name: each.adapter for name, each in self.defenses.items() if each.adapter}

    def get_variant_settings(self, name: str) -> dict[str, Settings]:
        """Return `trees`, `pairs` and `training` as the variant `name` has them."""
        tables: dict[str, Settings] = {"trees": self.trees, "pairs": self.pairs, "training": self.training}
        overrides = self.variants[name].model_dump(exclude={"training": {"max_steps"}} if self.pilot else None)
        return {
            key: table.model_validate(merge_tables(table.model_dump(), overrides[key])) for key, table in tables.items()
        }

    @field_validator("epsilon")
    @classmethod
    def _validate_epsilon(cls, value: int) -> int:
        if not 2 <= value <= 5:
            raise ValueError("ε must be from 2 to 5: harm is scored from 1 to 5, and harmful means at least ε")
        return value

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.gate and "future" not in self.arms:
            raise ValueError("the gate judges the future arm, which `arms` leaves out")
        if (self.gate or self.audit) and not (self.attacks.use or self.attacks.replay.file):
            raise ValueError("an audit or the gate needs an attack, and `attacks.use` is empty")
        if self.gate and self.training_seeds > 1:
            raise ValueError("the gate judges one adapter, so it needs `training_seeds = 1`")
        if self.audit and self.arms:
            raise ValueError("an audit trains nothing, so it needs `arms = []`")
        if any(model.queries for role, model in self.role_models.items() if role != "attacker"):
            raise ValueError("only the attacker can be a list of `queries`")
        if self.models.defender.chat and (self.arms or self.adapters or self._has_defender_adapter):
            raise ValueError("a `Chat` of your own takes no adapter, so as the defender it needs `arms = []`")
        if self.models.similarity.chat:
            raise ValueError("the similarity model is an encoder, so it cannot be a `Chat`")
        if self.gate and self.attacks.replay.file:
            raise ValueError("the gate takes no `attacks.replay`: replay the conversations in an audit of the adapter")
        is_guard_judge = self.models.judge.guard_format or self.models.eval_judge.guard_format
        has_own_policy = self.rubric or (self.workflow != "reproduce" and self.system_prompt)
        if is_guard_judge and has_own_policy and self.judging.model_scores_harm:
            raise ValueError("a guard model judges by its own policy, and would not read your rubric or system prompt")
        return self

    @property
    def _has_defender_adapter(self) -> bool:
        return any(defense.adapter and not defense.model for defense in self.defenses.values())

    @model_validator(mode="after")
    def _validate_added_arms(self) -> Self:
        if (self.variants or self.defenses) and self.workflow != "reproduce":
            raise ValueError("an audit or the gate judges one arm. Compare `defenses` and `variants` with `run`")
        if self.variants and not self.arms:
            raise ValueError("`variants` take their number of steps from `arms`, which is empty")
        if reserved := self.defenses.keys() & Models.model_fields.keys():
            raise ValueError(f"defenses: {min(reserved)} is the name of a role. Give yours another")
        for name in self.variants:
            try:
                self.get_variant_settings(name)
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(map(str, (error.title.lower(), *problem["loc"])))
                raise ValueError(f"variants.{name}.{key}: {problem['msg'].removeprefix('Value error, ')}") from None
        return self


class Profile(Settings):
    name: str
    """It names the default run directory, and the expected results."""
    experiment: Experiment
    """What is computed."""
    machine: Machine
    """Where it is computed."""

    @model_validator(mode="after")
    def _validate_endpoint_roles(self) -> Self:
        roles = [role for role in self.experiment.role_models if role != "similarity"]
        if unknown := self.machine.endpoints.keys() - roles:
            raise ValueError(
                f"machine.endpoints.{min(unknown)}: there is no such role. The roles are {', '.join(roles)}"
            )
        return self
