"""The part of the preflight that looks at the model's layers and weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ablate.planning.preflight.loading import check_loading
from ablate.planning.preflight.prompts import LongestPrompt, Sources, check_prompts, inert, stages_that_play
from ablate.rollout.init_kwargs import InitKwargs
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.launcher import service_name
from ablate.spec.plan import Notice, Trait
from ablate.spec.reader import Row
from ablate.store.files import try_json
from ablate.store.models import has_weights
from ablate.tasks.base import Task
from ablate.trainers.base import trainer_for


def check_model(
    config: Config, task: Task, sources: Sources, train_rows: Sequence[Row], trains: bool
) -> Iterator[Notice | Trait | LongestPrompt]:
    """Refuse a model that cannot play these rows. Yield warnings, and what the model adds to ids."""
    yield from check_loading(config, trains)
    url = config.eval.server.url
    only_served = url and not (trains or config.has_warm_start or config.model.adapter)
    model = _skeleton(config) if config.model.name and not only_served else None
    resized = task.new_tokens and config.has_warm_start  # then every token gets an embedding
    embeddings = None if model is None or resized else model.config.get_text_config().vocab_size
    yield from check_prompts(config, task, sources, train_rows, embeddings)
    if trains and trainer_for(config).can.use_rollouts:
        yield from _check_dropout(config, model)
        yield from _check_router_loss(config, model)
        if model is not None:
            yield from _check_trainable(config, model)
            from ablate.trainers.model_setup import counts_padding

            if counts_padding(model):
                reason = "padding does not move the model's absolute positions"
                yield Trait(name="positions_from_mask", stages=["train"], reason=reason)
    if model is not None:
        yield from _check_merges(config, model, served=bool(service_name(url or "")))
    if config.eval.temperature and task.choices is None:
        reason = "each question is sampled from a random stream of its own"
        yield Trait(name="question_streams", stages=["evaluate"], reason=reason)


def _skeleton(config: Config) -> Any:
    """Return the model's layers without their values. The weights are checked, if they are on disk yet."""
    import torch
    from transformers import AutoModelForCausalLM

    from ablate.rollout.adapters import attach
    from ablate.rollout.policy import Policy

    policy = Policy.given(config).unquantized()
    trust: dict[str, Any] = {"trust_remote_code": config.model.trust_remote_code}
    try:
        architecture = policy.load_architecture()
        # Quantized weights may need a GPU, which the machine that plans may lack.
        if has_weights(policy.base) and not hasattr(architecture, "quantization_config"):
            model = policy.load_base(torch.float32, device_map="meta")
        else:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(architecture, **trust)
    except (OSError, ValueError, AssertionError) as error:  # the last for a pad token beyond the embeddings
        raise UserError(f"model.name={config.model.name} cannot be loaded: {one_line(error)}") from None
    if policy.adapter and has_weights(policy.adapter):
        return attach(model, policy.adapter, trainable=False)
    return model


def _check_trainable(config: Config, model: Any) -> Iterator[Trait]:
    from ablate.rollout.adapters import adapts_head, base_tensors, vocabulary_layers

    if config.model.lora and config.model.lora.targets:
        names = [name for name, module in model.named_modules() if not list(module.children())]
        names = [name.removesuffix(".base_layer") for name in names]
        head = next(n for n, m in vocabulary_layers(model).items() if m is model.get_output_embeddings())
        # PEFT complains only if no target at all exists, so one misspelled among several would go unseen.
        for target in config.model.lora.targets:
            if _is_target(head, target):
                raise UserError(f"model.lora.targets: TRL's loss cannot train LoRA on {target}; leave it out")
            if not any(_is_target(name, target) for name in names):
                leaves = sorted({name.rpartition(".")[2] for name in names})
                raise UserError(f"model.lora.targets: the model has no {target}; {suggest(target, leaves)}")
    if config.has_warm_start or not hasattr(model, "peft_config"):
        return
    adapter = Path(config.model.adapter or "")
    if adapts_head(model) or model.active_peft_config.is_prompt_learning:
        kind = "adapts the output layer" if adapts_head(model) else "is made of virtual tokens"
        raise UserError(
            f"the adapter {adapter} {kind}, which TRL's loss cannot train; "
            "it can be evaluated, and to train it, give a merged model"
        )
    uncopied = any(name.endswith(".default") for name, _ in model.named_parameters())  # by TRL
    if uncopied and config.train.trl.get("beta"):
        reason = "the KL's reference holds all of model.adapter"
        yield Trait(name="whole_reference", stages=["train"], reason=reason)
    # PEFT by itself saves the embeddings beside an adapter that is on them.
    targets = getattr(model.active_peft_config, "target_modules", None) or ()
    if base_tensors(model, adapter) and "embed_tokens" not in targets:
        reason = "checkpoints hold the embeddings that came with model.adapter"
        yield Trait(name="adapter_embeddings", stages=["train"], reason=reason)


def _is_target(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _check_merges(config: Config, model: Any, served: bool) -> Iterator[Trait]:
    """Yield the traits of merging an adapter. `served` tells whether adapters are merged for a server."""
    from ablate.rollout.adapters import adapts_tied_weights, is_tied, vocabulary_layers

    lora, warm = config.model.lora, config.has_warm_start
    given = adapts_tied_weights(model)
    embedding = next(iter(vocabulary_layers(model)))
    trained = is_tied(model) and any(_is_target(embedding, t) for t in (lora and lora.targets) or ())
    reason = "an adapter on tied embeddings is merged into the layer that it is on, and no other"
    if given and warm:
        yield Trait(name="tied_merge", stages=stages_that_play(config), reason=reason)
    elif served and (given or trained):
        yield Trait(name="tied_merge", stages=["evaluate"], reason=reason)
    precision = config.train.precision
    in_16_bits = precision in ("bf16", "fp16") or (precision == "auto" and config.train.device == "cuda")
    if warm and config.warm_start.lora_rank and in_16_bits:
        reason = "the warm start's adapter is merged in fp32"
        yield Trait(name="fp32_merge", stages=stages_that_play(config), reason=reason)


def _check_router_loss(config: Config, model: Any) -> Iterator[Notice | Trait]:
    """Check the setting for the balancing loss of a mixture of experts."""
    asked = config.train.trl.get("router_aux_loss_coef")
    architecture = None if model is None else model.config.get_text_config()
    if hasattr(architecture, "output_router_logits"):
        if getattr(architecture, "router_aux_loss_coef", 0) if asked is None else asked:
            reason = "the experts' balancing loss is taken over TRL's own micro-batches"
            yield Trait(name="router_batches", stages=["train"], reason=reason)
    elif asked:
        raise UserError(
            "train.trl.router_aux_loss_coef: this model is not a mixture of experts; leave it out"
        )
    elif asked is not None:
        yield inert(
            "train.trl.router_aux_loss_coef has no effect, since this model is not a mixture of experts"
        )


def _check_dropout(config: Config, model: Any) -> Iterator[Notice | Trait]:
    """Check the settings for dropout. `model` is None for one from scratch, which has none."""
    asked, by_trl = config.model.dropout, config.train.trl.get("disable_dropout")
    if asked and by_trl:
        raise UserError("model.dropout=true contradicts train.trl.disable_dropout=true; drop one of them")
    found = model is not None and _has_dropout(config, model)
    if found and not asked:
        yield Trait(name="dropout_off", stages=["train"], reason="the model's own dropout is off")
    lora_dropout = config.model.lora and config.model.lora.dropout
    if asked and not found:
        yield inert("model.dropout has no effect, since this model has no dropout")
    if by_trl and lora_dropout:
        yield inert("model.lora.dropout has no effect with train.trl.disable_dropout=true")
    elif by_trl is not None and not lora_dropout and not asked:
        yield inert("train.trl.disable_dropout has no effect, since dropout is off unless model.dropout=true")


def _has_dropout(config: Config, model: Any) -> bool:
    """Return whether the start policy has dropout that `train.trl.disable_dropout`, if set, leaves on."""
    from ablate.trainers.model_setup import has_dropout, is_rate

    trl = config.train.trl
    if any(is_rate(name, value) for name, value in InitKwargs.of(config).overrides.items()):
        return True
    layers_are_off = bool(trl.get("disable_dropout"))
    adapter = try_json(Path(config.model.adapter) / "adapter_config.json") if config.model.adapter else None
    if adapter and adapter.get("lora_dropout") and not (config.has_warm_start or layers_are_off):
        return True
    own = (module for name, module in model.named_modules() if "lora_dropout" not in name)
    return has_dropout(own, count_layers=not layers_are_off)
