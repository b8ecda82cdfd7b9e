"""A classifier as a reward component, against transformers' own pipeline and model."""

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertTokenizer

from ablate.spec.errors import UserError
from ablate.tasks.components.classifier import RewardModel
from tests.project import TOY
from tests.tiny_models import save_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "good", "bad"]
PROMPTS, COMPLETIONS = ["the film", "the", "the film was"], [" was good good", " bad", ""]
TEXTS = [prompt + completion for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True)]


def save_encoder(folder, labels, kind=AutoModelForSequenceClassification, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(WORDS), id2label=dict(enumerate(labels)), initializer_range=0.5, **sizes, **settings
    )
    transformers.set_seed(0)
    kind.from_config(config).save_pretrained(folder)
    BertTokenizer({word: n for n, word in enumerate(WORDS)}, model_max_length=12).save_pretrained(folder)
    return str(folder)


def by_pipeline(folder, label, texts=TEXTS):
    results = transformers.pipeline("text-classification", folder, device="cpu")(texts, top_k=None)
    return [next(entry["score"] for entry in result if entry["label"] == label) for result in results]


@pytest.mark.parametrize(
    ("labels", "problem_type"),
    [
        (["bad", "good", "neither"], None),
        (["good", "long"], "multi_label_classification"),
        (["bad", "good"], "regression"),
        (["good"], None),
    ],
)
def test_a_label_gives_what_the_pipeline_gives(tmp_path, labels, problem_type):
    folder = save_encoder(tmp_path, labels, problem_type=problem_type)
    scores = RewardModel(folder, "good", batch_size=2)(PROMPTS, COMPLETIONS)
    assert scores == pytest.approx(by_pipeline(folder, "good"), abs=1e-5)
    assert len(set(scores)) == 3


def test_a_decoder_with_labels_reads_text_and_chats_as_the_pipeline_does(tmp_path):
    folder = str(save_model(tmp_path))
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=2).save_pretrained(folder)
    score = RewardModel(folder, "LABEL_1")
    assert score(PROMPTS, COMPLETIONS) == pytest.approx(by_pipeline(folder, "LABEL_1"), abs=1e-5)
    chat = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "good"}]
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    assert score([chat[:1]], [chat[1:]]) == pytest.approx(by_pipeline(folder, "LABEL_1", [text]), abs=1e-5)


def test_without_a_label_the_score_is_the_logit_of_text_without_special_tokens_as_in_trl(tmp_path):
    folder = save_encoder(tmp_path, ["score"])
    batch = AutoTokenizer.from_pretrained(folder)(
        TEXTS, return_tensors="pt", padding=True, add_special_tokens=False
    )
    with torch.no_grad():
        logits = AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits[:, 0]
    assert RewardModel(folder)(PROMPTS, COMPLETIONS) == pytest.approx(logits.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "label", "message"),
    [
        (AutoModelForSequenceClassification, [], "has 2 labels; set `label` .*: NEGATIVE, POSITIVE"),
        (AutoModelForSequenceClassification, ["POSITVE"], "has no label POSITVE; did you mean POSITIVE"),
        (transformers.AutoModelForMaskedLM, ["POSITIVE"], "was saved as BertForMaskedLM, which is not a seq"),
    ],
)
def test_planning_refuses_a_model_that_cannot_give_the_score(
    project, preflight_in_process, kind, label, message
):
    save_encoder(project.path / "judge", ["NEGATIVE", "POSITIVE"], kind)
    (project.path / "judge/model.safetensors").unlink()  # the config is enough
    labelled = [f"task.components.mood.label={name}" for name in label]
    with pytest.raises(UserError, match=rf"task\.components\.mood.* the model {message}"):
        project.plan(*TOY, "task.components.mood.model=judge", *labelled)


def test_a_head_that_only_the_config_claims_is_never_scored_with(tmp_path):
    folder = save_encoder(tmp_path, ["bad", "good"], transformers.AutoModel)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(UserError, match=r"classifier\.weight"):
        RewardModel(folder, "good")(PROMPTS, COMPLETIONS)


def test_text_beyond_the_classifiers_length_is_refused_and_never_cut(tmp_path):
    with pytest.raises(UserError, match="have 13 tokens, and the classifier reads 12"):
        RewardModel(save_encoder(tmp_path, ["bad", "good"]), "good")(["the"], [" good" * 10])
