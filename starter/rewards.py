"""Each public function that takes `completions` is a reward component, with TRL's signature.

Name any column of the data as an argument, and it arrives as a list: `Right Answer` as `right_answer`.
CSV cells are text, unless `column_types` in conf/task/mine.yaml says otherwise.
Return a number for each completion, or None where the component does not apply.
"""

import re


def correct(completions, answer, **kwargs):
    return [float(_text(said) == str(truth)) for said, truth in zip(completions, answer, strict=True)]


def copied(completions, prompts, **kwargs):
    """Partial credit: the completion is one of the prompt's words."""
    words = [re.findall(r"\w+", _text(prompt)) for prompt in prompts]
    return [float(_text(said) in own) for said, own in zip(completions, words, strict=True)]


def _text(value):
    """With `chat: true`, prompts and completions are lists of messages."""
    return (value if isinstance(value, str) else value[-1]["content"]).strip()
