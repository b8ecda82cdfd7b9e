"""`ablate gc` frees what a dry run has left, and nothing else."""

import pytest

from ablate.cli.main import main
from ablate.launch.gc import find_garbage, free
from ablate.planning.planner import save
from ablate.store.models import Hub
from tests.project import TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")
SWEEP = (*TOY, "reward.weights.brevity=0,1")


def collect(project):
    assert main(["gc", "--root", str(project.root), "--delete"]) == 0


def files(project):
    return {str(path.relative_to(project.root)) for path in project.root.rglob("*") if path.is_file()}


def test_only_the_store_s_own_marks_and_the_user_s_files_stay(project, monkeypatch):
    monkeypatch.chdir(project.path)
    assert main(["-m", *SWEEP, "launcher=slurm", "--dry_run"]) == 0
    assert any(name.startswith("study/sbatch/") for name in files(project))
    project.write("artifacts/study/notes.txt", "mine")
    collect(project)
    left = {name for name in files(project) if not name.startswith(".store/saving/")}
    assert left - {".store/records/salt"} == {".store/format.json", "study/notes.txt"}


def test_a_real_study_keeps_its_files_and_its_hub_data(project):
    real, dry = save(project.planned(*SWEEP)), save(project.planned(*SWEEP, dry_run=True))
    hub = Hub(real.store)
    for study, names in ((real, ["lab/both:train"]), (dry, ["lab/both:train", "lab/tried:train"])):
        for name in names:
            study.plan.arms[0].setup.inputs[f"data:{name}"] = "0"
            project.write(hub.dataset_path(name), "rows")
        study.save()
    before = files(project)
    collect(project)
    gone = {
        name for name in before - files(project) if not name.startswith(("study-dry_run/", ".store/saving/"))
    }
    assert gone == {str(hub.dataset_path("lab/tried:train").relative_to(project.root))}
    assert not dry.path.exists()


def test_a_dry_run_that_was_launched_since_it_was_listed_stays(project):
    store = save(project.planned(*SWEEP, dry_run=True)).store
    (item,) = (item for item in find_garbage(store, False, False) if item.dry_run)
    save(project.planned(*SWEEP))
    assert not free(item)
    assert len(project.study().plan.runs) == 2
