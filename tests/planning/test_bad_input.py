import pytest

from ablate.cli.main import main
from tests.project import TOY

CASES = [
    (["train.learning_rat=1"], "unknown key train.learning_rat; did you mean train.learning_rate?"),
    (["learning_rate=1"], "learning_rate?"),
    (["+train.lerning_rate=1"], "did you mean learning_rate?"),
    (["+train.max_steps=1"], "exists already"),
    (["reward=basline"], "did you mean baseline?"),
    (["model=smollm"], "model=smollm: no such option"),
    (["model=./nowhere"], "./nowhere does not exist"),
    (["model=pretrained"], "model.name has no value"),
    (["sweep=reward_weight"], "did you mean reward_weights?"),
    (["tracking=wandb", "tracking.project=lab/runs"], "W&B accepts at most 128 characters"),
    (["launcher=slrum"], "did you mean slurm?"),
    (["launcher.partition=gpu"], "add launcher=slurm"),
    (["launcher.timeout_min=5"], "no effect on a local launch"),
    (["launcher=slurm", "launcher.sbatch.array=1"], "is set by ablate"),
    (["root=x", "status"], "the command goes first"),
    (["reward.weights.formt=1"], "did you mean format?"),
    (["train.learning_rate=0.o1"], "train.learning_rate=0.o1: expected a valid number"),
    (["train.max_steps=true"], "train.max_steps=True: expected a number"),
    (["train.num_generations=1"], "train.num_generations=1"),
    (["train.learning_rate=${nothing}"], "nothing"),
    (["reward=outcome_only", "reward.weights.outcome=0"], "all zero"),
    (["train.micro_batch=5"], "does not divide the 32 completions of a process in a step; try 4"),
    (["launcher.processes=3"], "train.prompts_per_step=8 cannot be split over 3 processes"),
    (["eval.metric=strict_success"], "did you mean strict_success_rate?"),
    (["eval.samples=4"], "set eval.temperature"),
    (["curriculum.components=[tol]"], "did you mean tool?"),
    (["seed=1,2"], "add -m"),
    (["-m", "seed=range(0,100000000)"], "more than 100,000"),
    (["-m", "seed=-1,2"], "=-1"),
    (["-m", "launcher.slots=1,2"], "cannot be swept"),
    (["-m", "reward=glob(zz*)"], "has no values"),
    (["-m", "reward=baseline,uniform", "baseline=unifrom"], "did you mean uniform?"),
    (["--experiments", "unifrom"], "did you mean uniform?"),
    (["--reward_config", "absent.json"], "absent.json: no such file"),
    (["--dry"], "unrecognized arguments: --dry"),
    (["reward=[a"], "cannot read the override"),
    (["reward.weights.*=0"], "reward.weights.*=0: a key cannot contain a wildcard; name each key"),
    (["curriculum.components[0]=a"], "write an item of a list as KEY.0"),
    (["-m", "reward.weights.tool=sort(1,a)"], "sort(1,a): TypeError while evaluating"),
    (["-m", "seed=sort(range(100000000,0,-3))"], "more than 100,000"),
    (["stauts"], "did you mean status?"),
    (["task=prompts", "task.rewards=rewards.py"], "set task.data=FILE"),
    (["task=prompts", "task.data=train.jsonl"], "set task.rewards"),
    ([*TOY, "task.data=trian.jsonl"], "task.data: trian.jsonl does not exist; did you mean train.jsonl?"),
    (
        [*TOY, "task.prompt_field=qestion"],
        "train.jsonl:1: no column qestion; set task.prompt_field: did you mean question?",
    ),
    ([*TOY, "task.eval_data=unanswered.jsonl"], "the component correct needs the column answer"),
    ([*TOY, "task.rewards=broken.py"], "broken.py:1: "),
    ([*TOY, "task.rewards=raising.py"], "cannot be imported: ModuleNotFoundError"),
    ([*TOY, "train.device=cuda", "launcher.gpus_per_run=0"], "no GPU is visible"),
    ([*TOY, "curriculum=jump"], "curriculum.components"),
    ([*TOY, "curriculum=easy_to_hard"], "curriculum.order_by=difficulty"),
    ([*TOY, "task.eval_data=long.jsonl"], "tokens, and the model's context holds 128"),
]


@pytest.mark.parametrize(("words", "message"), CASES, ids=[" ".join(words[-2:]) for words, _ in CASES])
def test_one_line_names_the_mistake_and_nothing_starts(project, monkeypatch, capsys, words, message):
    project.write_rows("unanswered.jsonl", [{"question": "1+1="}])
    project.write_rows("long.jsonl", [{"question": "why? " * 200, "answer": 0}])
    project.write("broken.py", "def f(:")
    project.write("raising.py", "import not_installed")
    monkeypatch.chdir(project.path)
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(project.root.glob("*/experiments_meta.json"))
