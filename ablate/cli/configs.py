"""`ablate --cfg job`: prints each arm's config as Hydra would, and neither plans nor starts anything."""

from functools import partial
from typing import Any

import yaml

from ablate.arguments import Arguments, request_of
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change
from ablate.planning.launchers import compose_launcher
from ablate.planning.resolve import complete_weights
from ablate.planning.sweep import expand
from ablate.spec.errors import UserError, suggest
from ablate.spec.secrets import hidden, require_no_keys


def print_configs(arguments: Arguments) -> None:
    """Print one YAML document for each arm. Where there are several, a comment names each."""
    if not arguments.cfg:
        raise UserError("--resolve and --package say how to print the config; add --cfg job")
    if arguments.cfg == "hydra":
        raise UserError(
            "--cfg hydra: the launcher takes the place of Hydra's own config; use --cfg job -p launcher"
        )
    request = request_of(arguments, arguments.dry_run)
    composer = Composer(request.project)
    sweep = expand(request, composer, partial(complete_weights, request))
    shared = [Change("launcher", compose_launcher(sweep.launcher, request.project).model_dump(mode="json"))]
    if sweep.seeds:
        shared.append(Change("seeds", sweep.seeds))
    documents = []
    for variant in sweep.variants:
        settings = variant.settings(composer, shared)
        require_no_keys(settings)
        if arguments.resolve:
            settings = composer.validated(settings).model_dump(mode="json")
        label = "/".join(filter(None, [variant.block, variant.name]))
        heading = f"# {label}\n" if len(sweep.variants) > 1 else ""
        text = yaml.safe_dump(_part(settings, arguments.package), sort_keys=False, allow_unicode=True)
        documents.append(heading + text.removesuffix("...\n"))  # which YAML puts after a lone value
    print(hidden("---\n".join(documents)), end="")


def _part(settings: Any, package: str | None) -> Any:
    for key in package.split(".") if package and package != "_global_" else ():
        known = settings if isinstance(settings, dict) else {}
        if key not in known:
            hint = suggest(key, known) if known else "leave it out"
            raise UserError(f"--package {package}: the config has no {key} there; {hint}")
        settings = known[key]
    return settings
