from ablate.spec.config import StrictTaskConfig


class PromptsConfig(StrictTaskConfig):
    prompt_field: str = "prompt"
    completion_field: str | None = None
    system_prompt: str | None = None
    chat: bool = False
    stop: list[str] = []
