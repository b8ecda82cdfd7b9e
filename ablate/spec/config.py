"""The typed schema of a run's config. `docs/config.md` explains each key."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ablate.spec.errors import SecretInConfig
from ablate.spec.kinds import Control, DesignKind
from ablate.spec.launcher import Address, LauncherConfig, cpu_cores
from ablate.spec.schema import Count, Number, Positive, Role, Section, Whole

Seed = Annotated[Whole, Field(lt=2**32)]
Controls = Annotated[list[Control], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
_SWITCH = BeforeValidator(lambda v: ({} if v else None) if isinstance(v, bool) else v)  # `true` for a section
LOOKS = (3, 5, 8, 12, 16, 24, 32)  # the numbers of seeds at which a staged study tests its comparisons


class EndpointConfig(Section):
    """How to reach a server. None of it decides a result."""

    url: Annotated[Address | None, Role.UNHASHED] = None
    api_key_env: Annotated[str | None, Role.UNHASHED] = None  # the variable that holds a bearer token
    timeout: Annotated[Positive, Role.UNHASHED] = 120.0
    retries: Annotated[Whole, Role.UNHASHED] = 5

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name and not (name.isidentifier() and name.isupper()):
            raise SecretInConfig(
                "expected the name of an environment variable, in capitals, and not the key itself"
            )
        return name


class ModelServerConfig(EndpointConfig):
    """An OpenAI-compatible server that generates for evaluations."""

    timeout: Annotated[Positive, Role.UNHASHED] = 600.0
    concurrency: Annotated[Count, Role.UNHASHED] = 64


class ComponentConfig(Section):
    """A reward component of the user's own, or options for one that `task.rewards` defines."""

    function: Annotated[str | None, Role.CODE] = None
    model: Annotated[str | None, Role.MODEL] = None
    label: str | None = None  # of a classifier with several: the one whose probability is the score
    args: dict[str, Any] = {}
    enabled: bool = True
    eval_only: bool = False
    timeout: Annotated[Positive | None, Role.UNHASHED] = None
    retries: Annotated[Whole, Role.UNHASHED] = 0
    concurrency: Annotated[Count | None, Role.UNHASHED] = None
    cache: Annotated[bool, Role.UNHASHED] = False
    trial: Annotated[bool, Role.UNHASHED, Field(exclude_if=bool)] = True  # whether planning may call it

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.function and self.model:
            raise ValueError("give `function` or `model`, not both")
        return self

    def ignores(self, name: str) -> bool:
        # A listed one that is off is as good as absent. One of `task.rewards` would count without its entry.
        return not self.enabled and (name != "enabled" or bool(self.function or self.model))


class TaskConfig(Section):
    """Keys that every task has. A task adds its own in a subclass, or reads extra ones from its YAML."""

    model_config = ConfigDict(extra="allow")

    target: Annotated[str, Role.CODE] = Field(alias="_target_")
    presets: Annotated[dict[str, str], Role.UNHASHED] = {}
    late_components: Annotated[list[str] | None, Role.UNHASHED] = None  # only read by curricula's YAML
    data: Annotated[str | None, Role.DATA, Role.TRAIN_ONLY] = None
    eval_data: Annotated[str | None, Role.DATA, Role.EVAL_ONLY, Role.UNHASHED] = None
    files: Annotated[list[str], Role.FILE] = []
    column_types: dict[str, Literal["text", "number", "integer", "boolean", "json"]] = {}
    rewards: Annotated[str | None, Role.CODE, Role.SCORING] = None
    components: Annotated[dict[str, ComponentConfig], Role.SCORING] = {}
    max_turns: Count = 5
    max_completion_length: Annotated[Count, Role.SCORING] = 256
    max_turn_length: Annotated[Count | None, Role.SCORING] = None

    @field_validator("components", mode="before")
    @classmethod
    def _bare_paths(cls, components: Any) -> Any:
        if not isinstance(components, dict):
            return components
        return {name: {"function": c} if isinstance(c, str) else c for name, c in components.items()}

    def located(self, project: Path) -> Self:
        """Return the config with the files that a shorthand, such as a folder, stands for."""
        return self

    def blocks_by(self, key: str, project: Path) -> list[Any] | None:
        """Return the values to sweep when `by` names one of the task's keys, and nothing gives it any."""
        return None

    def split_benchmarks(self) -> tuple[Self, dict[str, str]]:
        """Return the config without its shorthand for known benchmarks, and their `eval.benchmarks`."""
        return self, {}

    def with_reward(
        self, reward: "RewardConfig", curriculum: "CurriculumConfig"
    ) -> tuple[Self, "RewardConfig"]:
        """Return the config and the reward, made to fit each other. A second call changes nothing."""
        return self, reward


class StrictTaskConfig(TaskConfig):
    """The base for a task that declares all of its keys."""

    model_config = ConfigDict(extra="forbid")


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive | None = None
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    targets: list[str] | None = None


class ScratchConfig(Section):
    """A Llama built from random weights, with a tokenizer trained on the task's text."""

    layers: Count = 2
    width: Count = 64
    heads: Count = 4
    vocabulary: Annotated[Count, Field(ge=260)] = 1024
    context: Count = 2048

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class ModelConfig(Section):
    name: Annotated[str | None, Role.MODEL] = None
    revision: Annotated[str | None, Role.UNHASHED] = None  # the commit that it pins enters through `name`
    scratch: ScratchConfig | None = None
    adapter: Annotated[str | None, Role.MODEL] = None
    lora: Annotated[LoraConfig | None, _SWITCH] = None
    load_in_4bit: bool = False  # QLoRA: the frozen base is held in 4 bits
    follows_instructions: Annotated[bool, Role.UNHASHED] = True  # only read by tasks' YAML
    chat_template: Annotated[str | None, Role.FILE] = None  # a Jinja file, in place of the tokenizer's own
    chat_template_kwargs: dict[str, Any] = {}
    keep_special_tokens: bool = False  # whether the text of a turn shows them
    date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] = "2024-07-26"  # a chat template's "today"
    dropout: bool = False  # whether the model's own dropout is on in training
    trust_remote_code: Annotated[bool, Role.UNHASHED] = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.scratch is None):
            raise ValueError("give one of model.name (a hub name or a folder) and model.scratch")
        if self.adapter and self.scratch:
            raise ValueError("model.adapter needs the model that it was trained on; set model=NAME")
        if self.load_in_4bit and self.scratch:
            raise ValueError("model.load_in_4bit is for a pretrained model; set model=NAME")
        if self.chat_template and "chat_template" in self.chat_template_kwargs:
            raise ValueError("give the template as model.chat_template or in its kwargs, not both")
        return self


class WarmStartConfig(Section):
    """Supervised training on the task's demonstrations, before GRPO. No steps means none."""

    steps: Whole = 0
    max_epochs: Positive | None = None
    max_tokens: Count | None = None
    batch_size: Count = 32
    micro_batch: Annotated[Count | None, Role.UNHASHED] = None
    learning_rate: Positive = 2e-5
    lora_rank: Count | None = None
    mistakes: Annotated[Number, Field(ge=0, le=1)] = 0.0  # the share that is wrong on purpose
    seed: Seed = 0

    @model_validator(mode="after")
    def _batch_splits(self) -> Self:
        if self.micro_batch and self.batch_size % self.micro_batch:
            raise ValueError(f"micro_batch={self.micro_batch} must divide batch_size={self.batch_size}")
        return self


class Gate(Section):
    """A component counts only where the score `by` is `at_least` this high, and is 0 elsewhere."""

    by: str
    at_least: Number = 1.0


class RewardConfig(Section):
    weights: dict[str, Number] = {}
    default_weight: Annotated[Number, Role.UNHASHED] = 1.0  # planning writes it into `weights`
    normalize: bool = False
    caps: bool = False
    gates: dict[str, Gate] = {}  # by the component that is gated
    # What training pays in place of this reward. A stored config holds it only if it is set.
    control: Annotated[Control | None, Field(exclude_if=lambda kind: kind is None)] = None

    @field_validator("gates", mode="before")
    @classmethod
    def _bare_names(cls, gates: Any) -> Any:
        if not isinstance(gates, dict):
            return gates
        return {name: {"by": g} if isinstance(g, str) else g for name, g in gates.items() if g is not None}

    @property
    def gatekeepers(self) -> set[str]:
        """The scores that gate a rewarded component. They have a say in training, whatever their weight."""
        return {gate.by for name, gate in self.gates.items() if self.weights.get(name, self.default_weight)}

    @property
    def teaches_nothing(self) -> bool:
        """Whether a completed reward is a control, or has no weight left, as an arm of a design may."""
        return bool(self.control) or not any(self.weights.values())


class CurriculumPoint(Section):
    """From `step` finished updates on, multiply these components' weights by these factors."""

    step: Whole
    factors: dict[str, Number] = {}


class CurriculumConfig(Section):
    """Either `components`, `factor` and `steps`, or any schedule as `points`; and the data's order."""

    components: list[str] = []
    factor: Number = 1 / 3
    steps: Whole = 30
    points: list[CurriculumPoint] = []
    interpolation: Literal["step", "linear"] = "step"
    order_by: str | None = None
    levels: list[str] = ["easy", "medium", "hard"]

    @field_validator("components", mode="before")
    @classmethod
    def _named(cls, components: Any) -> Any:
        if components is None:
            raise ValueError(
                "this task names no components to hold back; list them, as in curriculum.components=[a,b]"
            )
        return components

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.points and self.components:
            raise ValueError("give `points` or `components`, not both; start from curriculum=none")
        if any(early.step >= late.step for early, late in pairwise(self.points)):
            raise ValueError("the steps of `points` must increase")
        return self


class AdvantageConfig(Section):
    """How a group's rewards become advantages."""

    kind: Literal["group", "sibling"] = "group"
    scale: Literal["group", "batch", "none"] = "group"  # whose SD divides the centred rewards
    alpha: Annotated[Number, Field(ge=0, le=1)] = 0.5  # the group's share, beside the siblings'
    function: Annotated[str | None, Role.CODE] = None
    args: dict[str, Any] = {}

    @field_validator("scale", mode="before")
    @classmethod
    def _as_trl_spells_it(cls, scale: Any) -> Any:
        return ("group" if scale else "none") if isinstance(scale, bool) else scale

    @model_validator(mode="after")
    def _args_have_a_function(self) -> Self:
        if self.args and not self.function:
            raise ValueError("`args` are for a function of your own; set advantage.function")
        return self


class FastConfig(Section):
    """A switch for each fast path. One that is unset is on, unless a run that resumes began without it."""

    prefix_cache: bool | None = None
    lean_forward: bool | None = None
    packed_weights: bool | None = None
    overlap: bool | None = None
    shared_prompt: bool | None = None
    labelled_head: bool | None = None
    skip_zero_rows: bool | None = None
    onednn: bool | None = None
    vllm: bool | None = None

    def chosen(self, before: Collection[str] | None = None) -> frozenset[str]:
        """Return the paths that are on. `before` are those that a resumed run began with."""
        unset = (name for name, on in self if on is None and (before is None or name in before))
        return frozenset([*unset, *(name for name, on in self if on)])


class RefillConfig(Section):
    """DAPO's dynamic sampling: a step samples further batches, until it has enough groups that vary."""

    by: str | None = None  # the score that has to vary within a group; None for the reward
    max_batches: Annotated[Count, Field(ge=2)] = 10  # in one step, with the first


class TrainConfig(Section):
    max_steps: Count = 100
    epochs: Annotated[Positive | None, Role.UNHASHED] = None  # planning turns it into `max_steps`
    prompts_per_step: Count = 8
    num_generations: Annotated[Count, Field(ge=2)] = 4
    learning_rate: Annotated[Number, Field(ge=0)] = 1e-6
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # A stored config holds these two only if they are set.
    trainer: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    refill_groups: Annotated[RefillConfig | None, _SWITCH, Field(exclude_if=lambda on: on is None)] = None
    trl: dict[str, Any] = {}
    command: Annotated[str | None, Role.COMMAND] = None
    micro_batch: Annotated[Count | None, Role.UNHASHED] = None
    micro_batch_tokens: Annotated[Count | None, Role.UNHASHED] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], Role.UNHASHED] = "auto"
    threads: Annotated[Count | None, Role.UNHASHED] = None
    save_steps: Annotated[Count, Role.UNHASHED] = 25
    keep_optimizer: Annotated[Count | None, Role.UNHASHED] = None
    keep_trajectories: Annotated[bool, Role.UNHASHED] = False
    fast: Annotated[FastConfig, Role.UNHASHED] = FastConfig()

    @field_validator("fast", mode="before")
    @classmethod
    def _all_at_once(cls, fast: Any) -> Any:
        return dict.fromkeys(FastConfig.model_fields, fast) if isinstance(fast, bool) else fast

    @model_validator(mode="before")
    @classmethod
    def _trainer_fits_command(cls, values: Any) -> Any:
        """Drop a `trainer` that would be chosen anyway, so that naming it changes no id."""
        if not isinstance(values, dict) or values.get("trainer") is None:
            return values
        name, command = values["trainer"], values.get("command")
        if name == "command" and not command:
            raise ValueError("trainer=command has nothing to run; set train.command")
        if command and name != "command":
            raise ValueError(f"trainer={name} would ignore train.command; leave one of them out")
        return values | {"trainer": None} if name in ("trl", "command") else values

    @property
    def trainer_name(self) -> str:
        """The module of `ablate.trainers` that trains the run."""
        return self.trainer or ("command" if self.command else "trl")

    @property
    def cpu_threads(self) -> int:
        """The threads of a job. They do not follow the slots, since sums differ on other threads."""
        return self.threads or min(4, cpu_cores())

    @property
    def completions_per_step(self) -> int:
        return self.prompts_per_step * self.num_generations

    @property
    def updates_per_batch(self) -> int:
        """How many updates are made on one batch of rollouts."""
        return int(self.trl.get("num_iterations", 1))

    @property
    def scales_each_component(self) -> bool:
        return self.trl.get("multi_objective_aggregation") == "normalize_then_sum"


class EvalConfig(Section):
    class Harness(Section):
        """A benchmark of lm-eval, with the options of the harness's own command and their defaults."""

        task: str | None = None  # a task, a group or a tag that is built in
        file: Annotated[str | None, Role.FILE] = None  # or the YAML of one
        num_fewshot: Whole | None = None
        apply_chat_template: bool = False
        fewshot_as_multiturn: bool = True
        system_instruction: str | None = None
        gen_kwargs: dict[str, Any] = {}
        think_end_token: str | None = None
        limit: Annotated[Count | None, Role.UNHASHED] = None  # it enters ids as a cell's limit
        batch_size: Annotated[Count, Role.UNHASHED] = 1
        confirm_run_unsafe_code: Annotated[bool, Role.UNHASHED] = False

        @model_validator(mode="after")
        def _is_complete(self) -> Self:
            if bool(self.task) == bool(self.file):
                raise ValueError("name one task for it, as eval.benchmarks.NAME=lm_eval:TASK under this NAME")
            if not (self.fewshot_as_multiturn or self.apply_chat_template):
                raise ValueError("fewshot_as_multiturn does nothing without apply_chat_template=true")
            return self

    metric: Annotated[str | None, Role.UNHASHED] = None
    lower_is_better: Annotated[list[str], Role.UNHASHED] = []
    higher_is_better: Annotated[list[str], Role.UNHASHED] = []
    # Benchmarks that stay out of the verdict. None goes by their names, such as `dev`.
    used_for_choosing: Annotated[list[str] | None, Role.UNHASHED] = None
    benchmarks: Annotated[dict[str, str | None], Role.DATA, Role.UNHASHED] = {}
    # The benchmarks that were given as `lm_eval:TASK`. A stored config holds it only if there are any.
    lm_eval: Annotated[dict[str, Harness], Role.UNHASHED, Field(exclude_if=lambda named: not named)] = {}
    every: Annotated[Count | None, Role.UNHASHED] = None
    limit: Annotated[Count | None, Role.UNHASHED] = None
    intermediate_limit: Annotated[Count | None, Role.UNHASHED] = None
    compress_intermediate: Annotated[bool, Role.UNHASHED] = False
    batch_size: Annotated[Count, Role.UNHASHED] = 16
    server: Annotated[ModelServerConfig, Role.UNHASHED] = ModelServerConfig()
    samples: Count = 1
    temperature: Annotated[Number, Field(ge=0)] = 0.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Whole = 0
    seed: Seed = 0

    @model_validator(mode="before")
    @classmethod
    def _harness_apart(cls, values: Any) -> Any:
        """Move each `lm_eval:TASK` to its options, so that `benchmarks` holds only rows for the task."""
        if not isinstance(values, dict):
            return values
        named, options = values.get("benchmarks", {}), values.get("lm_eval", {})
        if not (isinstance(named, dict) and isinstance(options, dict)):
            return values
        rows, options = {}, dict(options)
        for name, source in named.items():
            if not (isinstance(source, str) and source.startswith("lm_eval:")):
                rows[name] = source
            elif isinstance(options.setdefault(name, {}), dict):
                task = source.removeprefix("lm_eval:")
                is_file = "/" in task or task.endswith((".yaml", ".yml"))
                chosen = {"task": None, "file": task} if is_file else {"task": task, "file": None}
                options[name] = options[name] | chosen
        return values | {"benchmarks": rows, "lm_eval": options}

    @model_validator(mode="after")
    def _sampling_is_on(self) -> Self:
        if self.temperature == 0 and (self.samples > 1 or self.top_p < 1 or self.top_k):
            raise ValueError("samples, top_p and top_k do nothing when greedy; set eval.temperature above 0")
        return self


class TrackingConfig(Section):
    backend: Literal["none", "wandb"] = "none"
    project: str = "ablate"
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None


class DesignConfig(Section):
    """Arms that are made from the reward, by switching its components on and off."""

    kind: DesignKind | None = None
    components: list[str] = []  # those to switch; empty for all that are rewarded
    core: list[str] | None = None  # those that every arm keeps

    @field_validator("components", "core", mode="before")
    @classmethod
    def _one_as_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind is None and (self.components or self.core):
            raise ValueError("`components` and `core` need a design; add one, as in design=leave_one_out")
        if self.kind == "add_one" and self.core is None:
            raise ValueError("add_one starts from a core; name its components, as in design.core=[outcome]")
        for name in self.components:
            if name in (self.core or ()):
                raise ValueError(f"{name} is in both `core` and `components`; take it out of one")
        return self


class DecideConfig(Section):
    """How a study comes to its verdicts. With a margin, it adds seeds until each comparison is decided."""

    margin: Positive | None = None  # the smallest gap that matters, in the metric's own units
    max_seeds: Count = 16
    tuning_seeds: Annotated[list[Seed], Field(min_length=1)] = [
        1001,
        1002,
    ]  # they choose the values of `tune`

    @field_validator("max_seeds")
    @classmethod
    def _is_a_look(cls, seeds: int) -> int:
        if seeds not in LOOKS:
            raise ValueError(
                f"expected one of {', '.join(map(str, LOOKS))}, where the comparisons are tested"
            )
        return seeds

    @field_validator("tuning_seeds", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class Config(Section):
    """Everything about one run, and the study that asks for it."""

    root: str = "artifacts"
    name: str | None = None
    sweep: str | None = None
    baseline: str | None = None
    by: list[str] = []
    tune: list[str] = []
    design: DesignConfig = DesignConfig()
    controls: Controls = []
    decide: DecideConfig = DecideConfig()
    seeds: Annotated[list[Seed], Field(min_length=1)] = [42]
    seed: Seed = 42
    task: SerializeAsAny[TaskConfig]
    model: ModelConfig
    warm_start: WarmStartConfig = WarmStartConfig()
    reward: RewardConfig = RewardConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    launcher: LauncherConfig = LauncherConfig()
    tracking: TrackingConfig = TrackingConfig()
    variables: dict[str, Any] = {}  # top-level keys added with `+`

    @field_validator("by", "tune", "seeds", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("reward")
    @classmethod
    def _no_weight_for_what_is_off(cls, reward: RewardConfig, known: ValidationInfo) -> RewardConfig:
        components = known.data["task"].components if "task" in known.data else {}
        off = {name for name, options in components.items() if not options.enabled}
        weights = {name: weight for name, weight in reward.weights.items() if name not in off}
        return reward.model_copy(update={"weights": weights}) if off else reward

    @model_validator(mode="after")
    def _qlora_has_an_adapter(self) -> Self:
        """4-bit weights cannot be trained, so `model.load_in_4bit` brings the default LoRA if need be."""
        model = self.model
        if model.load_in_4bit and not model.lora and (self.has_warm_start or not model.adapter):
            vars(self)["model"] = model.model_copy(update={"lora": LoraConfig()})  # sections are frozen
        return self

    @model_validator(mode="after")
    def _has_a_start_policy(self) -> Self:
        if self.model.adapter and self.model.lora and not self.has_warm_start:
            raise ValueError("model.adapter is trained further with its own rank; set model.lora=null")
        if self.model.scratch and not self.warm_start.steps:
            raise ValueError("warm_start.steps=0: a model built from scratch needs at least 1")
        return self

    @property
    def steering_scores(self) -> set[str]:
        """The scores that have a say in training whatever their weight: they gate, or choose the groups."""
        refill = self.train.refill_groups
        return self.reward.gatekeepers | ({refill.by} if refill and refill.by else set())

    @property
    def has_warm_start(self) -> bool:
        return self.warm_start.steps > 0
