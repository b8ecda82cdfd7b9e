"""The keys of `task=verify`, and how the reward's weights become the prices that the prompt states."""

from typing import Annotated, Literal, Self

from pydantic import field_validator, model_validator

from ablate.spec.config import CurriculumConfig, EndpointConfig, RewardConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import Count, Number, Role, Section, Whole
from ablate.tasks.data import SplittingConfig
from ablate.tasks.verify.protocol import SYSTEM_PROMPTS

PRICES = ("per_explore", "per_usd")


class JudgeConfig(EndpointConfig):
    """An OpenAI-compatible server that decides the answers which the rules reject."""

    model: str | None = None  # the name of the judge's model on the server
    max_tokens: Count = 512  # the most tokens in the judge's reply, including its thinking
    concurrency: Annotated[Count, Role.UNHASHED] = 16  # the most requests in flight at once

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.model) != bool(self.url):
            raise ValueError("give both task.judge.url and task.judge.model")
        return self


class Weights(Section):
    """A copy of the task's own entries in `reward.weights`."""

    correct: Number = 1.0  # the weight of a correct answer
    per_explore: Number = 0.0  # the weight of each explore
    per_usd: Number = 0.0  # the weight of each dollar that the revealed candidates cost
    row_per_explore: Number = 1.0  # the weight of the row's own price for each explore
    row_per_usd: Number = 1.0  # the weight of the row's own price for each dollar


class VerifyConfig(SplittingConfig):
    # Evaluations read it too, since `hold_out` takes their rows from it.
    # The questions with their candidates; if unset, generated equations.
    data: Annotated[str | None, Role.DATA] = None
    held_out: Annotated[Literal["test", "dev"], Role.EVAL_ONLY] = "test"  # which held-out rows are evaluated
    # How many candidates the model can reveal; if unset, the row's limit, or else all.
    max_explores: Count | None = None
    shuffle: bool = False  # shuffles the candidates of each question
    shuffle_seed: Whole = 0  # the seed for that shuffle
    # `auto` uses the chat template's tool calls if it has them; `text` never does.
    protocol: Literal["auto", "text"] = "auto"
    # Demonstrations mix the prompts, so arms that differ in these share a start policy.
    system_prompt: Annotated[str | None, Role.SCORING] = None  # `plain`, `checking`, or your own text
    # Whether the system message states the prices; if unset, as the row says, or else true.
    stated: Annotated[bool | None, Role.SCORING] = None
    # Set it if the chat template writes `<think>` itself.
    template_opens_think: Annotated[bool, Role.SCORING] = False
    judge: Annotated[JudgeConfig, Role.SCORING] = JudgeConfig()
    # `with_reward` writes both. Only the first changes what the model sees.
    # The weights that the prompt states; ablate copies them from the reward.
    stated_weights: Annotated[Weights | None, Role.SCORING] = None
    # The weights that evaluations charge; ablate copies them from the reward.
    charged_weights: Annotated[Weights | None, Role.EVAL_ONLY] = None

    @field_validator("system_prompt")
    @classmethod
    def _name_or_text(cls, prompt: str | None) -> str | None:
        if prompt and prompt.isascii() and prompt.isidentifier() and prompt not in SYSTEM_PROMPTS:
            raise ValueError(f"give a sentence, or the name of a prompt; {suggest(prompt, SYSTEM_PROMPTS)}")
        return prompt

    def with_reward(self, reward: RewardConfig, curriculum: CurriculumConfig) -> tuple[Self, RewardConfig]:
        """Return both with the prices settled. One that the reward sets replaces the row's own."""
        weights = {"correct": 1.0} | reward.weights
        for price in PRICES:
            given = weights.get(price)
            weights[price] = given or 0.0
            weights[f"row_{price}"] = 0.0 if given else weights.get(f"row_{price}", float(given is None))
        own = Weights(**{name: weights[name] for name in Weights.model_fields})
        scheduled = {*curriculum.components, *(name for p in curriculum.points for name in p.factors)}
        moved = sorted(scheduled & Weights.model_fields.keys())
        if moved and self.stated is not False:
            raise UserError(
                f"the curriculum changes the weight of {moved[0]}, and the prompt would still state the "
                "full weight; set task.stated=false"
            )
        copies = {"charged_weights": own, "stated_weights": None if self.stated is False else own}
        return self.model_copy(update=copies), reward.model_copy(update={"weights": weights})
