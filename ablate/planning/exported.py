"""Reads the arms of an exported study. Nothing in `conf/` has a say in them."""

from collections.abc import Sequence
from pathlib import Path

from ablate.planning.hydra.overrides import Axis
from ablate.planning.hydra.tree import Tree
from ablate.planning.variants import Variant
from ablate.spec.errors import UserError
from ablate.spec.exported import ExportedStudy
from ablate.spec.reader import read_json
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs

_MAKE_ARMS = ("design", "controls", "by", "tune")


def exported_variants(study: ExportedStudy, axes: Sequence[Axis], project: Path) -> list[Variant]:
    """Return the arms with their stored configs. `axes` are overrides for all of them."""
    for axis in axes:
        if axis.swept or axis.key.partition(".")[0] in _MAKE_ARMS:
            raise UserError(
                f"{axis.key} would add or regroup arms, but the arms of an export are fixed; leave it out"
            )
    if not study.arms:
        raise UserError("exported.arms is empty; export the study again")
    variants = []
    for arm in study.arms:
        files = arm.config if isinstance(arm.config, dict) else {None: arm.config}
        stored: dict[int | None, Tree] = {seed: _config(project / name) for seed, name in files.items()}
        variant = Variant(arm.name, arm.block, [axis.choices[0] for axis in axes], arm.swept, arm.tuned)
        variant.left_out, variant.stored = arm.left_out, stored
        baseline = next(iter(stored.values())).get("baseline")
        if arm.is_baseline and baseline:
            variant.aliases.add(baseline)
        variants.append(variant)
    return variants


def require_same_inputs(study: ExportedStudy, inputs: Inputs, project: Path) -> None:
    """Refuse data or a model that the reader has added, if it is not what the study had."""
    for key, expected in study.fingerprints.items():
        kind, _, name = key.partition(":")
        if kind not in (Role.DATA.value, Role.FILE.value, Role.MODEL.value):
            raise UserError(f"exported.fingerprints: {key} must begin with data:, file: or model:")
        if (project / name).exists() and inputs.fingerprint(Role(kind), str(project / name)) != expected:
            raise UserError(
                f"{name} is not what the exported study used; put the original there, or delete its line "
                "under `fingerprints` in the sweep file to run with the current version"
            )


def _config(path: Path) -> Tree:
    content = read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} is not an arm's config; export the study again")
    return content
