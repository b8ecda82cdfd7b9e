"""Planning, training and evaluating, on a catalogue that is smaller than any beam."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ablate.cli.commands.score import score_predictions
from ablate.report.publish import publish
from ablate.spec.errors import UserError
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import weights
from tests.tiny_models import save_model

SHORT = (
    *("name=study", "task.folder=shop", "warm_start.steps=30", "warm_start.max_epochs=null"),
    *("warm_start.batch_size=12", "warm_start.learning_rate=1e-2", "train.learning_rate=1e-3"),
    *("train.max_steps=3", "train.prompts_per_step=2", "train.threads=1"),
)
SMALL = ("task=recommend", *SHORT, "model.scratch.layers=1", "model.scratch.width=32")
EVERY_STAGE = ("warm_start", "train", "evaluate")


@pytest.fixture(autouse=True)
def _always(preflight_in_process, shop):
    shop()


def blocks(study):
    return [block.label for block in study.plan.blocks]


def test_the_sweep_has_a_block_for_each_data_set(project, shop):
    study = project.plan("sweep=sibling", "task.train_size=50", "task.eval_size=5")
    assert blocks(study) == ["task.category=generated_even", "task.category=generated_skewed"]
    assert [arm.name for arm in study.plan.arms][::2] == ["rule", "ranking", "sibling"]
    assert (len({run.id for run in study.plan.runs}), len({run.start for run in study.plan.runs})) == (18, 2)

    shop("Pens", splits=("valid", "test"))
    assert blocks(project.plan("sweep=sibling", "task.folder=shop")) == [
        "task.category=Pens",
        "task.category=Toys",
    ]
    by_name = project.plan("sweep=sibling", "task.folder=shop", "task.category=toys")
    by_file = project.plan("sweep=sibling", "task.data=shop/train/Toys_5_2016.csv")
    assert blocks(by_name) == blocks(by_file) == [""]
    assert [run.id for run in by_name.plan.runs] == [run.id for run in by_file.plan.runs]


def test_only_the_same_users_row_has_leaked(project):
    def leaks():
        return [w.message for w in project.plan(*SMALL).plan.warnings if w.code == "train_eval_overlap"]

    (message,) = leaks()
    assert "12 of the 12 rows of test/Toys_5_2016.csv also occur in train/Toys_5_2016.csv" in message
    held_out = project.path / "shop/test/Toys_5_2016.csv"
    held_out.write_text(held_out.read_text().replace("\nA", "\nB"))
    assert not leaks()


def test_what_each_setting_makes_anew(project):
    def ids(*overrides):
        (run,) = project.plan(*SMALL, *overrides).plan.runs
        return run.start, run.id, run.start_cells[0].id

    def changed(*overrides):
        return [new != old for new, old in zip(ids(*overrides), before, strict=True)]

    before = ids()
    assert changed("task.eval_beams=5") == [False, False, True]
    assert changed("task.sample_beams=true") == changed("train.trl.beta=0") == [False, True, False]
    index = project.path / "shop/index/Toys.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"13": ["<a_3>", "<b_1>", "<c_1>"]}))
    assert changed() == [True, True, True]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.trl.top_k=5", "train.trl.top_k is refused: this task ranks its choices by beam search"),
        ("train.trl.use_vllm=true", "train.trl.use_vllm is refused: this task ranks"),
        ("eval.server.url=http://127.0.0.1:1", "eval.server.url is refused: this task ranks"),
        ("eval=sampled", "eval.temperature is refused"),
    ],
)
def test_what_beam_search_cannot_honour(project, override, message):
    with pytest.raises(UserError, match=message):
        project.plan(*SMALL, override)


def test_a_model_without_the_tokens_needs_a_warm_start(project):
    model = save_model(project.path / "model")
    with pytest.raises(UserError, match="lacks 7 of the task's tokens, such as <a_1>"):
        project.plan("task=recommend", "task.folder=shop", f"model={model}", "warm_start.steps=0")


def test_a_whole_study(project, monkeypatch):
    batches, play_batch = [], EpisodeTrainer.play_batch
    monkeypatch.setattr(EpisodeTrainer, "play_batch", lambda t: batches.append(play_batch(t)) or batches[-1])
    gentle = ("warm_start.steps=80", "train.prompts_per_step=12", "train.learning_rate=1e-4")
    study = project.plan("sweep=sibling", *SMALL[1:], *gentle, "seed=42")
    assert "few_choices" in [warning.code for warning in study.plan.warnings]
    rule, ranking, sibling = execute(study, EVERY_STAGE)
    assert len({weights(folder) for folder in (rule, ranking, sibling)}) == 3
    for batch in batches:
        assert len(batch) == 12 * 12 and len({episode.text for episode in batch[:12]}) == 12
    record = sibling.read_metrics()[-1]
    assert record["sibling_group_count"] == 2 + 4 + 12 and record["kl"] > 0

    publish(study, figures=False)
    page = (study.path / "ablation_table.md").read_text()
    assert all(
        t in page for t in ("most popular", "over start", "Cumulative accuracy", "Drop-off", "Hit rate")
    )
    cell = study.cell_folder(study.plan.runs[2], study.plan.runs[2].cells[0])
    assert all(len(set(trace["ranking"])) == len(trace["ranking"]) == 12 for trace in cell.traces())
    metrics = cell.summary().metrics
    assert metrics["hr@20"] == 1 and metrics["hr@3"] > 0.5  # chance is a quarter
    again = score_predictions(cell.traces_file, ["task=recommend"], project.path)["metrics"]
    assert all(again[name] == metrics[name] for name in again.keys() - {"reward"})


@pytest.mark.slow
def test_with_alpha_1_sibling_trains_as_group_does(project):
    sampled = (*SMALL, "task.sample_beams=true", "train.num_generations=6")
    (group,) = execute(project.plan(*sampled))
    (sibling,) = execute(project.plan(*sampled, "advantage=sibling", "advantage.alpha=1"))
    assert any(record["grad_norm"] for record in group.read_metrics()) and weights(group) == weights(sibling)


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=2"]], ids=["whole", "lora"])
def test_a_synced_reference_follows_the_policy(project, lora):
    synced = ("train.trl.ref_model_sync_steps=2", "train.trl.ref_model_mixup_alpha=1")
    (folder,) = execute(project.plan(*SMALL, *lora, *synced, "train.max_steps=4"))
    assert [record["kl"] > 1e-8 for record in folder.read_metrics()] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])  # the second ties its embeddings
def test_tokens_are_added_under_lora_and_the_result_loads_anywhere(project, architecture):
    model = save_model(project.path / "model", architecture)
    lora = ("warm_start.lora_rank=4", "warm_start.steps=60", "model.lora.rank=2")
    study = project.plan("task=recommend", f"model={model}", *SHORT, *lora, "task.template='{history}>'")
    (folder,), (run,) = execute(study, EVERY_STAGE), study.plan.runs
    start = study.store.start(run.start).final
    tokenizer = AutoTokenizer.from_pretrained(folder.final)
    old, new = (load_file(path / "model.safetensors") for path in (model, start))
    for name in (name for name in old if old[name].shape != new[name].shape):
        assert torch.equal(old[name], new[name][:262]) and new[name][-7:].std(0).mean() > 0.05  # they moved
    assert AutoModelForCausalLM.from_pretrained(start).config.vocab_size == len(tokenizer) >= 262 + 7

    trained = AutoPeftModelForCausalLM.from_pretrained(folder.final).eval()
    trace = next(study.cell_folder(run, run.cells[0]).traces())

    def log_probability(sid):
        ids = torch.tensor([[*tokenizer(trace["prompt"] + sid)["input_ids"], tokenizer.eos_token_id]])
        assert "".join(tokenizer.convert_ids_to_tokens(ids[0, -4:-1])) == sid
        return trained(ids).logits[0, -5:-1].log_softmax(1)[range(4), ids[0, -4:]].sum().item()

    assert trace["ranking"] == sorted(trace["ranking"], key=log_probability, reverse=True)
    # A model that has the tokens is trained as it is.
    ready = project.plan("task=recommend", f"model={start}", *SHORT, "warm_start.steps=0")
    assert not ready.plan.config_of(ready.plan.runs[0]).has_warm_start


@pytest.mark.slow
def test_the_sweep_as_a_user_runs_it(project, shop):
    shop("Pens", splits=("valid", "test"))
    shown = project.run("sweep=sibling", *SMALL[1:], "seed=42", "--experiments", "rule", "sibling").stdout
    assert shown.count("start policy") >= 2 and "most popular" in shown
    tables = project.summary()["blocks"]
    assert list(tables) == ["task.category=Pens", "task.category=Toys"]
    assert all(table["metric"] == "ndcg@10" and len(table["arms"]) == 2 for table in tables.values())
