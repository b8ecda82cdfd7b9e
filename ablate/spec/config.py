"""The typed schema of a run's config. The comment at each field is its meaning in `docs/settings.md`."""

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

    url: Annotated[Address | None, Role.UNHASHED] = None  # the server's URL, or `service:NAME`
    # The environment variable that holds a bearer token.
    api_key_env: Annotated[str | None, Role.UNHASHED] = None
    timeout: Annotated[Positive, Role.UNHASHED] = 120.0  # seconds to wait for an answer
    retries: Annotated[Whole, Role.UNHASHED] = 5  # further attempts after a request fails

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

    timeout: Annotated[Positive, Role.UNHASHED] = 600.0  # seconds to wait for an answer
    concurrency: Annotated[Count, Role.UNHASHED] = 64  # the most requests in flight at once


class ComponentConfig(Section):
    """A reward component of the user's own, or options for one that `task.rewards` defines."""

    # The reward function, as `FILE.py:NAME` or an import path.
    function: Annotated[str | None, Role.CODE] = None
    model: Annotated[str | None, Role.MODEL] = None  # a reward model or classifier, as a hub name or a folder
    label: str | None = None  # for a classifier with several labels: the label whose probability is the score
    args: dict[str, Any] = {}  # keyword arguments for the function
    enabled: bool = True  # `false` switches the component off, so that it is not loaded or called
    eval_only: bool = False  # computes the component only in evaluations, and not for the reward
    timeout: Annotated[Positive | None, Role.UNHASHED] = None  # the most seconds for one call
    retries: Annotated[Whole, Role.UNHASHED] = 0  # further attempts after an error or a timeout
    # Calls the function for one completion at a time, with this many calls in flight.
    concurrency: Annotated[Count | None, Role.UNHASHED] = None
    # Stores each value by row, completion and code, and reuses it in all runs under the root.
    cache: Annotated[bool, Role.UNHASHED] = False
    trial: Annotated[bool, Role.UNHASHED, Field(exclude_if=bool)] = True  # whether a launch tests it first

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

    # The task's class, as `FILE.py:NAME` or an import path.
    target: Annotated[str, Role.CODE] = Field(alias="_target_")
    # The task's default option for each config group, such as `reward`.
    presets: Annotated[dict[str, str], Role.UNHASHED] = {}
    # The components that the curricula `jump` and `ramp` hold back; only their YAML reads it.
    late_components: Annotated[list[str] | None, Role.UNHASHED] = None
    # The training rows: a file, a folder or a hub data set.
    data: Annotated[str | None, Role.DATA, Role.TRAIN_ONLY] = None
    # The rows of the benchmark called `test`.
    eval_data: Annotated[str | None, Role.DATA, Role.EVAL_ONLY, Role.UNHASHED] = None
    files: Annotated[list[str], Role.FILE] = []  # other files or folders whose content the results depend on
    # The type of each named column of the data.
    column_types: dict[str, Literal["text", "number", "integer", "boolean", "json"]] = {}
    # A Python file or module whose functions are reward components.
    rewards: Annotated[str | None, Role.CODE, Role.SCORING] = None
    # Further reward components, or options for those of `task.rewards`, by name.
    components: Annotated[dict[str, ComponentConfig], Role.SCORING] = {}
    max_turns: Count = 5  # the most turns of the model in an episode
    # The most tokens in an episode after the prompt, including the environment's tokens.
    max_completion_length: Annotated[Count, Role.SCORING] = 256
    max_turn_length: Annotated[Count | None, Role.SCORING] = None  # the most tokens in one turn of the model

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
    rank: Count = 16  # the rank of the adapter
    alpha: Positive | None = None  # LoRA's alpha; if unset, twice the rank
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0  # the dropout rate in the adapter
    targets: list[str] | None = None  # the modules that get an adapter; if unset, all linear layers


class ScratchConfig(Section):
    """A Llama built from random weights, with a tokenizer trained on the task's text."""

    layers: Count = 2  # the number of layers
    width: Count = 64  # the hidden size
    heads: Count = 4  # the number of attention heads
    vocabulary: Annotated[Count, Field(ge=260)] = 1024  # the most tokens in the vocabulary
    context: Count = 2048  # the context length, in tokens

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class ModelConfig(Section):
    name: Annotated[str | None, Role.MODEL] = None  # the model, as a hub name or a folder
    # The hub revision; the commit that it pins enters ids through `name`.
    revision: Annotated[str | None, Role.UNHASHED] = None
    # Builds a small Llama from random weights, instead of loading `model.name`.
    scratch: ScratchConfig | None = None
    adapter: Annotated[str | None, Role.MODEL] = None  # an existing adapter to continue training
    # Trains a LoRA adapter instead of all weights; `true` uses the defaults.
    lora: Annotated[LoraConfig | None, _SWITCH] = None
    load_in_4bit: bool = False  # QLoRA: the frozen base is held in 4 bits
    # Whether a built-in task's prompt includes instructions; only tasks' YAML reads it.
    follows_instructions: Annotated[bool, Role.UNHASHED] = True
    # A Jinja file that replaces the tokenizer's chat template.
    chat_template: Annotated[str | None, Role.FILE] = None
    chat_template_kwargs: dict[str, Any] = {}  # arguments for the chat template
    keep_special_tokens: bool = False  # keeps special tokens in the text that tasks and rewards see
    # The date that a chat template prints as today.
    date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] = "2024-07-26"
    dropout: bool = False  # whether the model's own dropout is on in training
    trust_remote_code: Annotated[bool, Role.UNHASHED] = False  # allows the model's own code to run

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

    steps: Whole = 0  # the number of supervised steps; 0 means no warm start
    max_epochs: Positive | None = None  # ends the warm start after this many epochs
    max_tokens: Count | None = None  # ends the warm start after this many tokens
    batch_size: Count = 32  # demonstrations in one step
    micro_batch: Annotated[Count | None, Role.UNHASHED] = None  # demonstrations in one backward pass
    learning_rate: Positive = 2e-5  # the learning rate of the warm start
    # Trains a LoRA adapter of this rank, and merges it afterwards; if unset, trains all weights.
    lora_rank: Count | None = None
    # The share of demonstrations that are wrong on purpose.
    mistakes: Annotated[Number, Field(ge=0, le=1)] = 0.0
    seed: Seed = 0  # the seed of the warm start, which all runs share

    @model_validator(mode="after")
    def _batch_splits(self) -> Self:
        if self.micro_batch and self.batch_size % self.micro_batch:
            raise ValueError(f"micro_batch={self.micro_batch} must divide batch_size={self.batch_size}")
        return self


class Gate(Section):
    """A component counts only where the score `by` is `at_least` this high, and is 0 elsewhere."""

    by: str  # the score that must be reached
    at_least: Number = 1.0  # the gated component is 0 where that score is below this value


class RewardConfig(Section):
    weights: dict[str, Number] = {}  # the weight of each component, by name
    # The weight of components that are not listed; planning writes it into `weights`.
    default_weight: Annotated[Number, Role.UNHASHED] = 1.0
    # Divides the reward by the sum of the absolute weights of the components that apply.
    normalize: bool = False
    caps: bool = False  # applies the task's upper limits to the total reward
    gates: dict[str, Gate] = {}  # for each gated component, the score that it depends on
    # A stored config holds this only if it is set.
    # Trains on a random or shuffled reward instead of the real one.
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

    step: Whole  # the number of finished updates at which the point takes effect
    # The factor on each component's weight; 1 for a component that is not listed.
    factors: dict[str, Number] = {}


class CurriculumConfig(Section):
    """Either `components`, `factor` and `steps`, or any schedule as `points`; and the data's order."""

    components: list[str] = []  # the components whose weights are reduced at first
    factor: Number = 1 / 3  # the factor on those weights at the start
    steps: Whole = 30  # the number of updates until those weights have their full value
    points: list[CurriculumPoint] = []  # any schedule, as a list of points; use it instead of `components`
    interpolation: Literal["step", "linear"] = "step"  # how the factors change between two points
    order_by: str | None = None  # a column by which each epoch is sorted, smallest first
    levels: list[str] = ["easy", "medium", "hard"]  # the order of that column's values, if they are words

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

    # `group` is GRPO's advantage; `sibling` also compares branches that share a prefix.
    kind: Literal["group", "sibling"] = "group"
    # Divides the centred rewards by the SD of the group, by that of the batch, or by nothing.
    scale: Literal["group", "batch", "none"] = "group"
    # With `sibling`, the share of the group's advantage in the blend.
    alpha: Annotated[Number, Field(ge=0, le=1)] = 0.5
    # Your own advantage function, as `FILE.py:NAME` or an import path.
    function: Annotated[str | None, Role.CODE] = None
    args: dict[str, Any] = {}  # keyword arguments for that function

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

    # Computes each prompt once for its group, and keeps the cache across turns.
    prefix_cache: bool | None = None
    # Decodes common architectures without the Python overhead of transformers and PEFT.
    lean_forward: bool | None = None
    packed_weights: bool | None = None  # on a CPU in fp32, decodes a small model from packed weights
    overlap: bool | None = None  # runs slow tools and rewards while the model decodes
    shared_prompt: bool | None = None  # computes a prefix that rows share only once in the loss
    labelled_head: bool | None = None  # on a CPU, computes logits only for tokens that have a loss
    skip_zero_rows: bool | None = None  # leaves rows that give no gradient out of the loss's passes
    onednn: bool | None = None  # on an AMD processor, runs large fp32 layers with oneDNN
    vllm: bool | None = None  # on a GPU, generates with vLLM if it is installed

    def chosen(self, before: Collection[str] | None = None) -> frozenset[str]:
        """Return the paths that are on. `before` are those that a resumed run began with."""
        unset = (name for name, on in self if on is None and (before is None or name in before))
        return frozenset([*unset, *(name for name, on in self if on)])


class RefillConfig(Section):
    """DAPO's dynamic sampling: a step samples further batches, until it has enough groups that vary."""

    by: str | None = None  # the score that must vary within a group; if unset, the reward
    max_batches: Annotated[Count, Field(ge=2)] = 10  # the most batches in one step, including the first


class TrainConfig(Section):
    max_steps: Count = 100  # the number of training steps
    # The length of training in epochs; planning turns it into `max_steps`.
    epochs: Annotated[Positive | None, Role.UNHASHED] = None
    prompts_per_step: Count = 8  # prompts in one batch
    # Episodes for each prompt, which is the size of a group.
    num_generations: Annotated[Count, Field(ge=2)] = 4
    learning_rate: Annotated[Number, Field(ge=0)] = 1e-6  # the learning rate of GRPO
    # The number format for computing; `auto` is bf16 on a GPU that supports it, and otherwise fp32.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # A stored config holds these two only if they are set.
    # What trains the run; if unset, `trl`, or `command` when `train.command` is set.
    trainer: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    # Samples new groups to replace those whose rewards are all equal; `true` uses the defaults.
    refill_groups: Annotated[RefillConfig | None, _SWITCH, Field(exclude_if=lambda on: on is None)] = None
    trl: dict[str, Any] = {}  # fields of TRL's `GRPOConfig`, by name
    command: Annotated[str | None, Role.COMMAND] = None  # your own training script, which replaces TRL
    micro_batch: Annotated[Count | None, Role.UNHASHED] = None  # completions in one backward pass
    # The most padded tokens in one pass of the loss.
    micro_batch_tokens: Annotated[Count | None, Role.UNHASHED] = None
    # `auto` uses the job's GPU if it has one.
    device: Annotated[Literal["auto", "cpu", "cuda"], Role.UNHASHED] = "auto"
    threads: Annotated[Count | None, Role.UNHASHED] = None  # CPU threads of one job; if unset, up to 4
    save_steps: Annotated[Count, Role.UNHASHED] = 25  # saves a checkpoint at this interval of steps
    # How many recent checkpoints keep the optimizer state; if unset, 2, or all for LoRA and tiny models.
    keep_optimizer: Annotated[Count | None, Role.UNHASHED] = None
    # Stores each training episode, with its components and advantage.
    keep_trajectories: Annotated[bool, Role.UNHASHED] = False
    # The fast paths; each is on unless you turn it off, and `false` turns off all of them.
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

        task: str | None = None  # a task, a group or a tag that is built into lm-eval
        file: Annotated[str | None, Role.FILE] = None  # the YAML file of your own task, instead of `task`
        num_fewshot: Whole | None = None  # examples before each question; if unset, the task's own number
        apply_chat_template: bool = False  # uses the model's chat template
        fewshot_as_multiturn: bool = True  # in a chat, makes each example a separate turn
        system_instruction: str | None = None  # text that comes before the examples
        gen_kwargs: dict[str, Any] = {}  # generation options, such as `max_gen_toks`
        think_end_token: str | None = None  # only the text after this token is scored
        # Uses only this many questions from the start of each task; it enters ids as a cell's limit.
        limit: Annotated[Count | None, Role.UNHASHED] = None
        batch_size: Annotated[Count, Role.UNHASHED] = 1  # the batch size of the harness
        # Allows a task that runs the model's code, with no sandbox.
        confirm_run_unsafe_code: Annotated[bool, Role.UNHASHED] = False

        @model_validator(mode="after")
        def _is_complete(self) -> Self:
            if bool(self.task) == bool(self.file):
                raise ValueError("name one task for it, as eval.benchmarks.NAME=lm_eval:TASK under this NAME")
            if not (self.fewshot_as_multiturn or self.apply_chat_template):
                raise ValueError("fewshot_as_multiturn does nothing without apply_chat_template=true")
            return self

    # The metric on which the arms are compared; if unset, the task's first.
    metric: Annotated[str | None, Role.UNHASHED] = None
    lower_is_better: Annotated[list[str], Role.UNHASHED] = []  # metrics for which a lower value is better
    higher_is_better: Annotated[list[str], Role.UNHASHED] = []  # metrics for which a higher value is better
    # Benchmarks that the verdict leaves out; if unset, those with names such as `dev`.
    used_for_choosing: Annotated[list[str] | None, Role.UNHASHED] = None
    # Benchmarks by name: a file, a hub data set, `lm_eval:TASK`, or `null` for the task's own rows.
    benchmarks: Annotated[dict[str, str | None], Role.DATA, Role.UNHASHED] = {}
    # A stored config holds this only if it is not empty.
    # Options for each benchmark that was given as `lm_eval:TASK`.
    lm_eval: Annotated[dict[str, Harness], Role.UNHASHED, Field(exclude_if=lambda named: not named)] = {}
    # Also saves and evaluates a checkpoint at this interval of steps.
    every: Annotated[Count | None, Role.UNHASHED] = None
    # Evaluates a fixed subsample of this many questions from each benchmark.
    limit: Annotated[Count | None, Role.UNHASHED] = None
    # Like `limit`, but only for checkpoints before the last.
    intermediate_limit: Annotated[Count | None, Role.UNHASHED] = None
    # Compresses the traces of checkpoints before the last.
    compress_intermediate: Annotated[bool, Role.UNHASHED] = False
    # Episodes that are scored together and, without vLLM, generated together.
    batch_size: Annotated[Count, Role.UNHASHED] = 16
    server: Annotated[ModelServerConfig, Role.UNHASHED] = ModelServerConfig()
    samples: Count = 1  # samples for each question
    temperature: Annotated[Number, Field(ge=0)] = 0.0  # the sampling temperature; 0 is greedy
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0  # nucleus sampling; 1 turns it off
    top_k: Whole = 0  # samples from this many of the likeliest tokens; 0 turns it off
    seed: Seed = 0  # the seed for sampling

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
    backend: Literal["none", "wandb"] = "none"  # where the study is tracked
    project: str = "ablate"  # the W&B project
    entity: str | None = None  # the W&B entity; if unset, your own
    mode: Literal["online", "offline"] | None = None  # if unset, `WANDB_MODE`, or else `online`


class DesignConfig(Section):
    """Arms that are made from the reward, by switching its components on and off."""

    kind: DesignKind | None = None  # which arms to make; `design=KIND` sets it too
    components: list[str] = []  # the components to switch on and off; if empty, all that have a weight
    core: list[str] | None = None  # the components that every arm keeps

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
    max_seeds: Count = 16  # the most seeds for each arm: 3, 5, 8, 12, 16, 24 or 32
    # The seeds that are used to choose the values of `tune`.
    tuning_seeds: Annotated[list[Seed], Field(min_length=1)] = [
        1001,
        1002,
    ]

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

    root: str = "artifacts"  # the folder that holds all studies and their results
    name: str | None = None  # the study's name; if unset, the sweep's name, or the task and the swept keys
    sweep: str | None = None  # the name of a sweep file
    # The arm that the others are compared with; if unset, the first that is not a control.
    baseline: str | None = None
    by: list[str] = []  # swept keys that split the study into blocks, each with its own table
    tune: list[str] = []  # swept keys for which each arm uses its own best value
    design: DesignConfig = DesignConfig()
    controls: Controls = []  # control arms to add, whose reward carries no information
    decide: DecideConfig = DecideConfig()
    seeds: Annotated[list[Seed], Field(min_length=1)] = [42]  # the seeds of each arm
    seed: Seed = 42  # the seed of one run; if you give it, it wins over `seeds`
    task: SerializeAsAny[TaskConfig]  # the data, the episodes and the reward components
    model: ModelConfig  # the model that is trained
    warm_start: WarmStartConfig = WarmStartConfig()
    reward: RewardConfig = RewardConfig()  # how the components are combined into the reward
    # How the weights or the order of the data change during training.
    curriculum: CurriculumConfig = CurriculumConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    train: TrainConfig = TrainConfig()  # the training run
    eval: EvalConfig = EvalConfig()  # the evaluation of checkpoints
    launcher: LauncherConfig = LauncherConfig()  # where and how jobs run
    tracking: TrackingConfig = TrackingConfig()  # tracking in Weights & Biases
    variables: dict[str, Any] = {}  # your own variables, including top-level keys added with `+`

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
