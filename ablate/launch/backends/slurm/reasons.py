"""What SLURM's reasons for a pending job mean, and what to change."""

import re

_CANCEL_AND = "`ablate cancel` the study and run its command again with"
_NEVER = f"it can never start; {_CANCEL_AND}"
# The first match counts.
_ADVICE = {
    r"Dependency$": "it follows the study's earlier jobs",
    r"DependencyNeverSatisfied": f"{_CANCEL_AND} another launcher.sbatch.dependency",
    r"Priority|Resources": "it is in line",
    r"BeginTime": "it was requeued or given a start time, and starts by itself",
    r"PartitionTimeLimit|.*MaxWall.*": f"{_NEVER} a lower launcher.timeout_min",
    r"PartitionNodeLimit|.*MaxNodePerJob.*": f"{_NEVER} other launcher.nodes",
    r".*(Max|Min)Cpu(PerJob|PerNode|NotSat).*": f"{_NEVER} other launcher.cpus_per_task",
    r".*(MaxMem(ory)?Per(Job|Node|Limit)|MinMem).*": f"{_NEVER} other launcher.mem_gb",
    r".*(MaxGRESPer(Job|Node)|MinGRES).*": f"{_NEVER} other launcher.gpus_per_run",
    r"PartitionConfig|BadConstraints": f"{_NEVER} another launcher.partition or constraint",
    r"InvalidAccount|AccountNotAllowed": f"{_CANCEL_AND} another launcher.account",
    r"InvalidQOS|QOSNotAllowed|Job's QOS.*": f"{_CANCEL_AND} another launcher.qos",
    r"JobHeldUser": "it is on hold; run `scontrol release` on it, and leave out launcher.sbatch.hold",
    r"JobHeldAdmin": "the site has put it on hold; ask the site's staff",
    r".*held.*|JobHoldMaxRequeue": "its node could not start it; run `scontrol release` on it",
    r"Partition(Down|Inactive)": f"it is closed; wait, or {_CANCEL_AND} another launcher.partition",
    r".*Grp.*(Minutes|Wall).*": f"the hours are used up; wait, or {_CANCEL_AND} another launcher.account",
    r"(Assoc|QOS).*|JobArrayTaskLimit": "you or your group are at a limit; it starts as other jobs end",
    r".*Reserv.*|ReqNodeNotAvail.*|Nodes required.*|NodeDown": (
        f"its nodes are down or reserved; wait, or {_CANCEL_AND} a lower launcher.timeout_min"
    ),
}


def explain(reason: str) -> str | None:
    """Return SLURM's reason with its meaning, or None if it has given none yet."""
    if reason in ("", "None", "(null)"):
        return None
    found = (advice for pattern, advice in _ADVICE.items() if re.fullmatch(pattern, reason))
    return f"{reason}: {next(found, 'see `scontrol show job` on it')}"


def is_for_ever(reason: str) -> bool:
    return _NEVER in (explain(reason) or "")


def needs_the_user(why: str) -> bool:
    """Return whether a job that waits for this is worth a line while the launch is watched."""
    return not why.startswith(("Dependency:", "Priority:", "Resources:", "BeginTime:"))
