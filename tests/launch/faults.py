"""A reward that misbehaves when a file in the project tells it to. That leaves the run's id alone,
since what lies in a folder of installed packages is no input.
"""

import json

from ablate.store.files import whole_lines

SOURCE = """
import json, os, random, signal, sys, time
from pathlib import Path

def _out_of_memory(*args, **kwargs):
    raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

def fault(completions, trainer_state, log_metric, **kwargs):
    training, step = hasattr(log_metric, "__self__"), trainer_state.global_step + 1
    if training:
        with open("steps.jsonl", "a") as steps:
            gpus, node = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURMD_NODENAME")
            seen = {"step": step, "pid": os.getpid(), "time": time.time(), "gpus": gpus, "node": node}
            print(json.dumps(seen), file=steps)
    for order in sorted(Path("site-packages").glob("fault-*.json")) if training else ():
        try:
            kind, at, once = json.loads(order.read_text())
        except FileNotFoundError:  # another process has carried it out
            continue
        if at not in (step, None):
            continue
        if once:
            order.unlink(missing_ok=True)
        if kind == "raise":
            raise ValueError("the judge is down")
        if kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "memory":  # in the update, since a reward's own error is not retried
            sys.modules["torch"].Tensor.backward = _out_of_memory
        if kind == "hang":
            time.sleep(3600)
        time.sleep({"crawl": 15, "slow": 0.2, "drag": 0.04}.get(kind, 0))
        while kind == "hold" and order.exists() and json.loads(order.read_text())[1] == at:
            time.sleep(0.05)
    return [random.random() for _ in completions]
"""


def arm(project, kind, step=None, once=True):
    order = project.write("site-packages/order.tmp", json.dumps([kind, step, once]))
    return order.rename(order.with_name(f"fault-{kind}.json"))


def steps(project):
    """Each step that any run has played."""
    return [json.loads(line) for line in whole_lines(project.path / "steps.jsonl")]


def step_numbers(project):
    return [seen["step"] for seen in steps(project)]
