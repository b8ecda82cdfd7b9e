"""An agent's files as a user of TRL has them, and tiny models with real chat templates."""

from tests.tiny_models import build_model, byte_codec

SOURCE = '''
import asyncio
import random


def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number


async def halve(number: int) -> float:
    """Halve a number.

    Args:
        number: Any.
    """
    await asyncio.sleep(0)
    return number / 2


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, answer=3, **kwargs):
        self.value, self.goal = 0, answer
        return f" Reach {answer}."

    def add(self, amount: int) -> int:
        """Raise the counter.

        Args:
            amount: By how much.
        """
        if amount < 0:
            raise ValueError("only upwards")
        self.value += amount
        return self.value

    def get_reward(self):
        return -abs(self.goal - self.value) / 4


class Dice:
    def reset(self, **kwargs):
        self.secret = random.randrange(10**6)
        return f"Say {self.secret}."


BOTH = {"count": Counter, "dice": Dice}


def reached(environments, answer, **kwargs):
    return [float(getattr(env, "value", 0) >= goal) for env, goal in zip(environments, answer)]


def talk(completions, completion_ids, **kwargs):
    return [len(repr(said)) % 7 / 7 - len(ids) / 500 for said, ids in zip(completions, completion_ids)]
'''


def save_chat_model(path, template):
    """`template` names one of TRL's, such as qwen3. All have Qwen's tokens around a turn."""
    from trl import chat_template_utils

    tokenizer = byte_codec().tokenizer
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = getattr(chat_template_utils, f"{template}_chat_template", template)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    build_model(eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
