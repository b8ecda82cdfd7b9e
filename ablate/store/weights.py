"""Loads a model's weights whole. By itself, transformers fills what is missing with random numbers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, one_line

# Tensors that cannot change what the loaded model computes: constants that older releases of transformers
# saved, and separate parts such as a vision tower, a value head or a pooler that the classifier does not use.
_HARMLESS = re.compile(
    r"(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|position_ids)$"
    r"|(^|\.)(pooler|v_head|mtp|visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\."
)


def load_whole(kind: Any, folder: Path | str, what: str, **options: Any) -> Any:
    """Return `kind.from_pretrained(folder, **options)`, or raise `UserError` if any tensor is left out.

    `what` names the model in that error, as in `model.name`.
    """
    from safetensors import SafetensorError

    checked = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that they can be named
    try:
        model, report = kind.from_pretrained(str(folder), **options | checked)
    except SafetensorError as error:
        raise UserError(
            f"{what}: the weights in {folder} are damaged ({one_line(error)}); save or fetch them again"
        ) from None
    unused = [name for name in report["unexpected_keys"] if not _HARMLESS.search(name)]
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    require_whole(what, folder, report["missing_keys"], unused, misshapen)
    return model


def require_whole(
    what: str,
    folder: Path | str,
    missing: Collection[str],
    unused: Collection[str],
    misshapen: Collection[str] = (),
) -> None:
    """Raise `UserError`, naming the tensors, unless there is none of any kind."""
    kinds = {"missing": missing, "unused": unused, "of another shape": misshapen}
    faults = [f"{len(names)} {kind} ({_some(names)})" for kind, names in kinds.items() if names]
    if not faults:
        return
    prefix = _prefix(missing, unused)
    fix = f"save them without the prefix `{prefix}`" if prefix else "give weights and a config that match"
    raise UserError(f"{what}: not every tensor of {folder} can be loaded: {', '.join(faults)}; {fix}")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def _prefix(missing: Collection[str], unused: Collection[str]) -> str | None:
    """Return what a wrapper, such as DDP or `torch.compile`, has put before the names of the tensors."""
    for wanted in sorted(missing)[:20]:
        wanted = wanted.replace(".default.", ".")  # PEFT saves an adapter without its name
        for name in sorted(unused):
            name = name.replace(".default.", ".")
            if name.endswith(f".{wanted}"):
                return name.removesuffix(wanted)
    return None
