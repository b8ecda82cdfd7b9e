from typing import Annotated, Literal

from ablate.spec.config import StrictTaskConfig
from ablate.spec.schema import Count, Role


class ToolUseConfig(StrictTaskConfig):
    catalogue: Annotated[str | None, Role.FILE] = None
    describe_tools: bool = True
    train_size: Count = 2000
    held_out: Annotated[Literal["test", "dev"], Role.EVAL_ONLY] = "test"
    eval_size: Annotated[Count, Role.EVAL_ONLY] = 240
