"""For each key that can be swept: where changing it changes the run, and where it does not.

A case is a context and one override. It is compared with that context alone.
"""

from dataclasses import dataclass

from ablate.spec.config import FastConfig


@dataclass
class Context:
    overrides: str
    counts: str = ""  # overrides that change the result here, with spaces between them
    inert: str = ""  # those that do not, and get a warning
    task: str = "prompts"
    scripted: bool = False  # look at scripted episodes, where a tiny model would never get far enough
    stages: tuple[str, ...] = ("warm_start", "train")

    def cases(self):
        return [(text, True) for text in self.counts.split()] + [(text, False) for text in self.inert.split()]


def trl(text):
    return "".join(f" train.trl.{word} " for word in text.split())


TOY = "task=toy model=toy train.max_steps=3 train.save_steps=9 train.prompts_per_step=4 "
# Plain steps keep rounding errors small, where Adam would blow up those of a gradient near 0.
PLAIN = TOY + "train.learning_rate=0.5 train.trl.optim=sgd "
TWICE = PLAIN + "train.trl.num_iterations=3 "
GIVEN = "task=toy model=./given train.max_steps=2 train.prompts_per_step=2 train.learning_rate=1e-3 "
# For a context whose keys have no part in ids, and which would get the runs that another one left.
OWN_RUNS = "train.learning_rate=2e-3 "
EVALUATED = ("warm_start", "train", "evaluate")
UNTRAINED = "model=toy warm_start.steps=1 train.max_steps=2 train.prompts_per_step=2 "
SEARCH = UNTRAINED + "task=search_qa "
OWN_SEARCH = SEARCH + "task.data=qa.jsonl task.eval_data=qa.jsonl task.retriever.corpus=corpus.jsonl "
VERIFY = UNTRAINED + "task=verify model.scratch.context=4096 "
SHOP = UNTRAINED + "task=recommend task.items=20 task.train_size=16 task.eval_size=4 "
FAST = " ".join(f"train.fast.{name}=false" for name in FastConfig.model_fields if name != "vllm")


def calls(section, more=""):
    return "".join(f" {section}.{text} " for text in f"timeout=99 retries=1 {more}".split())


CONTEXTS = {
    "defaults": Context(
        TOY + "eval.metric=odd eval.higher_is_better=[odd]",
        counts="""
            train.max_steps=2 train.epochs=2 train.prompts_per_step=2 train.num_generations=2
            train.learning_rate=1e-2 train.precision=bf16 reward.weights.brevity=0 reward.default_weight=-1
            reward.control=random reward.control=shuffled reward.gates.noise=odd
            train.refill_groups.by=odd
            advantage.kind=sibling advantage.scale=none advantage.function=advantages.py:ranked
            curriculum.order_by=level
            curriculum.points=[{step:1,factors:{noise:0}}] model.lora.rank=2
            task.rewards=other.py task.components.more.function=other.py:more
            task.components.noise.enabled=false task.components.noise.eval_only=true
            task.components.noise.args={base:3} task.max_completion_length=1 task.max_turn_length=1
        """
        + trl("""
            temperature=2.0 top_p=0.3 top_k=2 min_p=0.5 repetition_penalty=9.0 shuffle_dataset=false
            generation_kwargs.min_new_tokens=3 beta=9.0 num_iterations=2 top_entropy_quantile=0.5
            entropy_coef=1.0 multi_objective_aggregation=normalize_then_sum lr_scheduler_type=linear
            warmup_steps=2 optim=sgd weight_decay=9.0 adam_beta1=0.1 adam_beta2=0.1 adam_epsilon=0.1
            max_grad_norm=1e-7
        """),
        inert=f"""
            advantage.alpha=0.1 curriculum.levels=[b,a]
            task.max_turns=1 task.max_turn_length=9 task.files=[other.py] task.max_tool_calling_iterations=1
            task.late_components=[noise] task.data_to_split=other.jsonl model.follows_instructions=false
            model.trust_remote_code=true model.revision=main model.dropout=true model.date=2020-01-01
            train.micro_batch=4 train.device=cpu train.threads=2 train.save_steps=1 train.keep_optimizer=1
            train.keep_trajectories=true train.micro_batch_tokens=64 warm_start.micro_batch=4 {FAST}
        """
        + calls("task.components.noise", "concurrency=2 cache=true trial=false")
        + trl("""
            optim=adamw_torch optim_args='momentum=0.9' optim_target_modules=[mlp]
            lr_scheduler_kwargs={num_cycles:2} disable_dropout=true
            router_aux_loss_coef=0.0 cast_lm_head_to_fp32=true
        """),
    ),
    "one update for each batch": Context(
        PLAIN,
        counts=trl("loss_type=grpo loss_type=dr_grpo loss_type=luspo delta=0.5 optim_args='momentum=0.9'"),
        inert=trl("""
            loss_type=cispo loss_type=vespo loss_type=bnpo importance_sampling_level=sequence epsilon=0.01
            epsilon_high=0.01 delta=1.01 off_policy_mask_threshold=0.0 adam_beta1=0.1 adam_beta2=0.1
            adam_epsilon=0.1 optim_args='momentun=0.9' optim_args='weight_decay=0.9'
        """),
    ),
    # One run stands for these, since they are all set at once: see `TOGETHER`.
    "fields that wait for another": Context(
        TOY,
        inert=trl("""
            sapo_temperature_neg=9.0 sapo_temperature_pos=9.0 vespo_k_pos=9.0 vespo_k_neg=9.0
            vespo_lambda_pos=9.0 vespo_lambda_neg=9.0 use_bias_correction_kl=false ref_model_mixup_alpha=0.1
            ref_model_sync_steps=1 entropy_coef_min=0.5 entropy_coef_max=0.6 entropy_coef_delta=0.5
            entropy_target=9.0 num_completions_to_print=1 ddp_find_unused_parameters=true ddp_bucket_cap_mb=1
            ddp_broadcast_buffers=false ddp_timeout=9 vllm_gpu_memory_utilization=0.1 vllm_max_model_length=9
            vllm_enable_sleep_mode=true vllm_model_impl=transformers vllm_importance_sampling_correction=false
            vllm_importance_sampling_mode=token_mask vllm_importance_sampling_clip_max=9.0
            vllm_importance_sampling_clip_min=0.1
        """),
    ),
    "speed and the log": Context(
        PLAIN,
        inert=trl("""
            activation_checkpointing=true activation_checkpointing_kwargs={use_reentrant:false} tf32=false
            torch_empty_cache_steps=1 pad_to_multiple_of=8 log_completions=true
            log_level=warning
        """),
    ),
    "older names": Context(
        TOY, inert=trl("gradient_checkpointing=true gradient_checkpointing_kwargs={use_reentrant:false}")
    ),
    # These switch the whole process over, or compile for minutes, so only their warning is looked at.
    "the process's own state": Context(
        TOY,
        inert=trl("full_determinism=true torch_compile=true torch_compile_backend=eager")
        + trl("torch_compile_mode=default"),
        stages=(),
    ),
    "a mean for each sequence": Context(PLAIN + trl("loss_type=grpo"), inert=trl("loss_type=sapo")),
    "a mask on tokens": Context(
        PLAIN + trl("top_entropy_quantile=0.5"), counts=trl("importance_sampling_level=sequence")
    ),
    "several micro-batches": Context(PLAIN + "train.micro_batch=2", counts=trl("loss_type=bnpo")),
    "several updates": Context(
        TWICE,
        counts=trl("""
            loss_type=cispo loss_type=sapo loss_type=vespo importance_sampling_level=sequence epsilon=0.01
            epsilon_high=0.01 delta=1.01
        """),
    ),
    "sapo": Context(
        TWICE + trl("loss_type=sapo"),
        # Under a loss that clips, the rows that this threshold masks may have no gradient anyway.
        counts=trl("sapo_temperature_neg=9.0 sapo_temperature_pos=9.0 off_policy_mask_threshold=0.0"),
        inert=trl("epsilon=0.01 epsilon_high=0.01 delta=1.01"),
    ),
    "sapo with one update": Context(PLAIN + trl("loss_type=sapo"), inert=trl("sapo_temperature_pos=9.0")),
    "cispo": Context(
        TWICE + trl("loss_type=cispo"), trl("epsilon_high=1.01"), trl("epsilon=0.01 delta=1.01")
    ),
    "vespo": Context(
        TWICE + trl("loss_type=vespo"),
        counts=trl("vespo_k_pos=9.0 vespo_k_neg=9.0 vespo_lambda_pos=9.0 vespo_lambda_neg=9.0"),
        inert=trl("importance_sampling_level=sequence"),
    ),
    "a KL term": Context(
        PLAIN + trl("beta=1.0"), trl("use_bias_correction_kl=false"), trl("sync_ref_model=true")
    ),
    "a KL term that may sync": Context(
        PLAIN + trl("beta=1.0 ref_model_sync_steps=1"), counts=trl("sync_ref_model=true")
    ),
    "a synced reference": Context(
        PLAIN + trl("beta=1.0 sync_ref_model=true ref_model_sync_steps=1"),
        counts=trl("ref_model_mixup_alpha=0.1 ref_model_sync_steps=2"),
    ),
    "an entropy bonus": Context(PLAIN + trl("entropy_coef=0.1"), counts=trl("use_adaptive_entropy=true")),
    "an adaptive bonus": Context(
        PLAIN + trl("use_adaptive_entropy=true entropy_target=99.0 entropy_coef_delta=0.2"),
        counts=trl("entropy_target=0.0 entropy_coef_delta=0.4 entropy_coef_max=0.1"),
    ),
    "the stock sampler": Context(
        TOY + OWN_RUNS + "train.fast=false",
        inert=trl("generation_kwargs.length_penalty=9.0 cache_implementation=dynamic"),
    ),
    "a schedule": Context(
        TOY + trl("lr_scheduler_type=cosine"), counts=trl("lr_scheduler_kwargs={num_cycles:2}")
    ),
    "a constant rate": Context(TOY + trl("lr_scheduler_type=constant"), inert=trl("warmup_steps=2")),
    "cut turns": Context(
        TOY + "task.max_turn_length=2",
        counts=trl("mask_truncated_completions=true"),
        inert="task.max_completion_length=3",
    ),
    "small steps": Context(PLAIN + "train.learning_rate=0.02", inert="reward.normalize=true"),
    "unscaled": Context(PLAIN + "advantage=unscaled", counts="reward.normalize=true"),
    "one group": Context(PLAIN + "train.prompts_per_step=1", inert="advantage.scale=batch"),
    "siblings": Context(PLAIN + "advantage=sibling", counts="advantage.alpha=0.1"),
    "no share for siblings": Context(PLAIN + "advantage.alpha=1", inert="advantage.kind=sibling"),
    "an own advantage": Context(
        PLAIN + "advantage.function=advantages.py:ranked", "advantage.args.power=3", "advantage.scale=none"
    ),
    "no curriculum": Context(
        TOY, inert="curriculum.factor=0.1 curriculum.steps=1 curriculum.interpolation=linear"
    ),
    "a curriculum": Context(
        PLAIN + "curriculum=jump task.late_components=[noise] curriculum.steps=2",
        counts="""
            curriculum.factor=0 curriculum.steps=1 curriculum.interpolation=linear
            task.late_components=[brevity] curriculum.components=[brevity]
        """,
    ),
    "points": Context(
        PLAIN + "curriculum.points=[{step:1,factors:{noise:0}}]",
        inert="curriculum.factor=0 curriculum.steps=2",
    ),
    "an order": Context(PLAIN + "curriculum.order_by=level", counts="curriculum.levels=[hard,medium,easy]"),
    "the start policy": Context(
        TOY + "warm_start.steps=4",
        counts="""
            model.scratch.layers=2 model.scratch.width=8 model.scratch.heads=1
            model.scratch.context=7 warm_start.steps=2 warm_start.max_epochs=1 warm_start.max_tokens=9
            warm_start.batch_size=4 warm_start.learning_rate=1e-3 warm_start.lora_rank=2 warm_start.mistakes=1
            warm_start.seed=1 task.data=other.jsonl task.prompt_field=level task.completion_field=level
            task.system_prompt=Add. task.chat=true task.stop=['3']
        """,
    ),
    "text that repeats": Context(
        TOY + "warm_start.steps=4 task.system_prompt=Calculate", counts="model.scratch.vocabulary=262"
    ),
    "a short warm start": Context(TOY + "warm_start.max_epochs=2", inert="warm_start.steps=40"),
    "a given model": Context(
        GIVEN,
        counts="model.name=./other model.adapter=./adapter model.load_in_4bit=true task._target_=own.py:Loud"
        + trl("model_init_kwargs={rms_norm_eps:0.5}"),
        inert="warm_start.learning_rate=1 task.completion_field=level model.chat_template_kwargs.absent=1",
    ),
    "a template with options": Context(
        GIVEN + "task.system_prompt=Add. model=./dated",
        counts="model.date=2020-01-01 model.chat_template_kwargs.greeting=Hello",
        inert="task.chat=true",
    ),
    "a model with dropout": Context(GIVEN + "model=./dropping", counts="model.dropout=true"),
    "a classifier": Context(
        GIVEN
        + "task.components.liked.model=./classifier task.components.liked.label=A reward.weights.noise=0",
        counts="task.components.liked.model=./other_classifier task.components.liked.label=B",
    ),
    "lora": Context(
        GIVEN + "model.lora.rank=2 train.learning_rate=1e-2",
        counts="model.lora.alpha=99 model.lora.dropout=0.5 model.lora.targets=[q_proj]",
    ),
    "a table of text": Context(
        GIVEN + "task.data=train.csv task.rewards=typed.py", counts="task.column_types={answer:integer}"
    ),
    "greedy evaluation": Context(
        GIVEN + OWN_RUNS + "eval.metric=odd train.save_steps=1",
        counts="""
            task.eval_data=other.jsonl eval.every=1 eval.limit=2 eval.temperature=1
        """,
        inert="""
            eval.seed=1 eval.every=9 eval.limit=99 eval.intermediate_limit=2 eval.compress_intermediate=true
            eval.batch_size=2 eval.metric=brevity eval.lower_is_better=[brevity]
            eval.higher_is_better=[brevity] eval.used_for_choosing=[]
        """
        + calls("eval.server", "concurrency=2 api_key_env=ACCESS"),
        stages=EVALUATED,
    ),
    "sampled evaluation": Context(
        GIVEN + OWN_RUNS + "train.save_steps=1 eval.temperature=1 eval.every=1",
        counts="eval.seed=1 eval.samples=2 eval.top_p=0.1 eval.top_k=2 eval.intermediate_limit=2",
        stages=EVALUATED,
    ),
    "benchmarks": Context(
        GIVEN + "task.eval_data=null eval.benchmarks.sums=test.jsonl",
        counts="eval.benchmarks.sums=other.jsonl",
        stages=EVALUATED,
    ),
    "a held-out share": Context(GIVEN + "task.eval_data=null task.hold_out=0.25", counts="task.hold_out=0.5"),
    "tool_use": Context(
        UNTRAINED + "task=tool_use model.scratch.context=4096 task.train_size=20 task.eval_size=20",
        counts="""
            task.train_size=10 task.eval_size=10 task.held_out=dev task.describe_tools=false task.max_turns=1
            task.catalogue=papers.jsonl model.follows_instructions=false reward.caps=true
            task.presets.reward=outcome_only
        """,
        inert="reward.default_weight=2",
        task="tool_use",
        scripted=True,
    ),
    "tool_use on files": Context(
        UNTRAINED
        + "task=tool_use model.scratch.context=4096 task.data=tools.jsonl task.eval_data=tools.jsonl",
        inert="task.train_size=10 task.eval_size=10 task.held_out=dev",
        task="tool_use",
        scripted=True,
    ),
    "search_qa": Context(
        SEARCH + "model.scratch.context=4096", counts="task.held_out=dev", task="search_qa", scripted=True
    ),
    "search_qa on files": Context(
        OWN_SEARCH + "model.scratch.context=4096",
        counts="""
            task.protocol=tool_calls task.instructions=false task.template_opens_think=true
            task.max_observation_chars=16 task.retriever.kind=unrelated task.retriever.top_k=1
            task.retriever.corpus=other_corpus.jsonl task.retriever.encoder=./given task.retriever.url=SERVER
            task.eval_retriever.kind=unrelated task.eval_retriever.top_k=1 task.eval_retriever.encoder=./given
            task.eval_retriever.corpus=other_corpus.jsonl task.eval_retriever.url=SERVER
        """,
        inert="""
            task.held_out=dev task.retriever.label=new task.eval_retriever.label=new
            task.retriever.api=batch_search task.eval_retriever.api=batch_search
        """
        + calls("task.retriever", "api_key_env=ACCESS"),
        task="search_qa",
        scripted=True,
    ),
    "search_qa's benchmarks": Context(
        OWN_SEARCH + "model.scratch.context=4096 task.eval_data=null task.benchmark_folder=one"
        " task.benchmarks=[nq] eval.benchmarks.popqa=qa.jsonl",
        counts="task.benchmark_folder=two task.benchmarks=[nq,popqa]",
        task="search_qa",
        scripted=True,
    ),
    "verify": Context(VERIFY, counts="task.held_out=dev", task="verify", scripted=True),
    "verify on a file": Context(
        VERIFY + "task.data=problems.jsonl task.hold_out=0.25 reward.weights.per_explore=0.1",
        counts="""
            task.data=other_problems.jsonl task.hold_out=0.5 task.max_explores=1 task.shuffle=true
            task.protocol=text task.system_prompt=checking task.stated=false task.template_opens_think=true
        """,
        inert="task.held_out=dev task.shuffle_seed=1 task.judge.max_tokens=9"
        + calls("task.judge", "concurrency=2 api_key_env=ACCESS")
        + " task.stated_weights={correct:9} task.charged_weights={correct:9}",
        task="verify",
        scripted=True,
    ),
    "verify with a judge": Context(
        VERIFY + "task.data=problems.jsonl task.hold_out=0.25 task.shuffle=true task.judge.url=SERVER/kind"
        " task.judge.model=kind",
        counts="task.shuffle_seed=1 task.judge.model=strict task.judge.max_tokens=9 task.judge.url=SERVER/no",
        task="verify",
        scripted=True,
    ),
    "recommend": Context(
        SHOP,
        counts="""
            task.items=30 task.train_size=8 task.eval_size=2 task.held_out=valid task.instructions=false
            task.template='Next:{history}' task.separator=';' task.suffix='.' task.category=CATEGORY
        """,
        task="recommend",
        scripted=True,
    ),
    "reasoning_gym": Context(
        UNTRAINED + "task=reasoning_gym model.scratch.context=1024 task.train_size=4 task.eval_size=2",
        counts="""
            task.generators=gcd task.generators.chain_sum.max_terms=2 task.levels=1 task.eval_levels=1
            task.train_size=3 task.eval_size=1 task.held_out=dev task.data_seed=1 task.system_prompt=direct
        """,
        inert="task.library_version=0 task.max_turns=2",
        task="reasoning_gym",
        scripted=True,
    ),
    "beams": Context(
        SHOP + "task.template='Next:{history}' task.eval_beams=12 train.num_generations=4",
        counts="task.sample_beams=true task.eval_beams=14",
        inert="task.instructions=false task.max_turns=1 task.max_turn_length=1 task.max_completion_length=1"
        + trl("mask_truncated_completions=true"),
        task="recommend",
        stages=EVALUATED,
    ),
    "recommend on files": Context(
        UNTRAINED + "task=recommend task.folder=shop task.category=Toys",
        counts="""
            task.folder=other_shop task.data=shop/train/short.csv task.index=more.index.json
            task.info=more.txt
        """,
        task="recommend",
        scripted=True,
    ),
}

TOGETHER = ("fields that wait for another", "older names")

# Keys that need a set-up of their own, and the tests that show them to count.
ELSEWHERE = {
    "seed": "planning/test_every_setting.py",
    "seeds": "planning/test_sweeps.py",
    "train.command": "launch/test_own_code.py",
    "train.trainer": "trainers/test_protocol.py",
    "train.trl.use_vllm": "vllm/test_study.py",
    "train.fast.vllm": "rollout/test_generators.py",
    "model.chat_template": "rollout/test_prompts.py",
    "model.keep_special_tokens": "rollout/test_prompts.py",
    "task.require_tags": "gym/test_scoring.py",
    "task.score_seconds": "gym/test_scoring.py",
    "task.tools": "tasks/test_agents.py",
    "task.environment": "tasks/test_agents.py",
    "train.refill_groups.max_batches": "trainers/test_refill.py",
    "eval.server.url": "rollout/test_served.py",
}
_OF_LM_EVAL = """task file num_fewshot apply_chat_template fewshot_as_multiturn system_instruction
    gen_kwargs think_end_token limit batch_size confirm_run_unsafe_code"""
ELSEWHERE |= {f"eval.lm_eval.{name}": "evaluate/test_harness.py" for name in _OF_LM_EVAL.split()}
