"""What TRL and verl call our settings. docs/migrating.md shows this table, and a test keeps the two in step."""

from typing import NamedTuple


class Equivalent(NamedTuple):
    setting: str
    """Empty where sgpo has none. The note then says what happens instead."""
    trl: str
    verl: str
    """Both hold names that spaces part."""
    note: str = ""


_ACTOR, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))

# Where a short name could be either of two, the earlier row wins.
EQUIVALENTS = {
    "Model and data": (
        Equivalent("model", "model_name_or_path model_revision", f"{_MODEL}.path", "A revision follows an `@`."),
        Equivalent("trust_remote_code", "trust_remote_code", f"{_MODEL}.trust_remote_code"),
        Equivalent("seed", "seed", ""),
        Equivalent("data.train", "train_dataset dataset_name", "data.train_files"),
        Equivalent("data.eval", "eval_dataset", "data.val_files"),
        Equivalent("data.config", "dataset_config", ""),
        Equivalent("data.split", "dataset_train_split", ""),
        Equivalent("data.problem_column", "", "data.prompt_key"),
        Equivalent("data.limit", "", "data.train_max_samples"),
        Equivalent(
            "data.max_prompt_tokens",
            "max_prompt_length",
            f"data.max_prompt_length {_ROLLOUT}.prompt_length data.filter_overlong_prompts data.truncation",
            "A longer prompt is always dropped, and never cut.",
        ),
        Equivalent("prompt.template_args", "chat_template_kwargs", "data.apply_chat_template_kwargs"),
    ),
    "Sampling": (
        Equivalent(
            "plan.group_size",
            "num_generations",
            f"{_ROLLOUT}.n",
            'Set `plan.strategy="grpo"` too, since the default strategy trains on only two answers of a group.',
        ),
        Equivalent(
            "sampling.max_tokens", "max_completion_length", f"data.max_response_length {_ROLLOUT}.response_length"
        ),
        Equivalent("sampling.temperature", "temperature", f"{_ROLLOUT}.temperature"),
        Equivalent(
            "",
            "top_p top_k min_p repetition_penalty",
            f"{_ROLLOUT}.top_p {_ROLLOUT}.top_k",
            "Training samples from the whole distribution, so that the ratio is unbiased. Evaluation has `eval.top_p`.",
        ),
        Equivalent(
            "environment.tools", "tools", f"{_ROLLOUT}.multi_turn.tool_config_path", "It lists Python functions."
        ),
        Equivalent("environment.factory", "environment_factory", ""),
        Equivalent(
            "environment.max_turns",
            "max_tool_calling_iterations",
            f"{_ROLLOUT}.multi_turn.max_assistant_turns",
            "It counts every turn of the model, the last answer included.",
        ),
    ),
    "Rewards": (
        Equivalent(
            "reward.verifier",
            "reward_funcs",
            "custom_reward_function.path custom_reward_function.name",
            "Name the function that judges the task as `file.py:name`. Any others go in `reward.functions`.",
        ),
        Equivalent("reward.functions", "reward_weights", "", "Each entry has its own `weight`."),
        Equivalent("reward.model", "", "reward_model.model.path reward_model.enable"),
        Equivalent(
            "reward.grade_cut_off",
            "mask_truncated_completions",
            "",
            "It is not the same: a cut-off answer stays in the loss, and counts as wrong unless this is true.",
        ),
    ),
    "The update": (
        Equivalent(
            "train.objective",
            "loss_type scale_rewards importance_sampling_level",
            f"algorithm.adv_estimator algorithm.norm_adv_by_std_in_grpo {_ACTOR}.loss_agg_mode "
            f"{_ACTOR}.policy_loss.loss_mode",
            "One name, such as `grpo`, `dr_grpo`, `gspo` or `ppo`, sets the advantage, the ratio and the averaging.",
        ),
        Equivalent("train.lr", "learning_rate", f"{_ACTOR}.optim.lr"),
        Equivalent(
            "train.lr_schedule", "lr_scheduler_type", f"{_ACTOR}.optim.lr_scheduler_type {_ACTOR}.optim.warmup_style"
        ),
        Equivalent("train.min_lr_ratio", "", f"{_ACTOR}.optim.min_lr_ratio"),
        Equivalent(
            "train.warmup_steps",
            "warmup_steps warmup_ratio",
            f"{_ACTOR}.optim.lr_warmup_steps {_ACTOR}.optim.lr_warmup_steps_ratio",
            "It is a number of steps, and never a share.",
        ),
        Equivalent(
            "",
            "adam_beta1 adam_beta2 adam_epsilon",
            f"{_ACTOR}.optim.betas",
            "The optimizer is AdamW, and only its rate and weight decay can be set.",
        ),
        Equivalent("train.weight_decay", "weight_decay", f"{_ACTOR}.optim.weight_decay"),
        Equivalent("train.max_grad_norm", "max_grad_norm", f"{_ACTOR}.grad_clip {_ACTOR}.optim.clip_grad"),
        Equivalent(
            "train.batch_prompts",
            "generation_batch_size per_device_train_batch_size gradient_accumulation_steps",
            "data.train_batch_size",
            "It counts the problems of a step on all devices together, where TRL counts completions.",
        ),
        Equivalent(
            "train.mini_batches",
            "steps_per_generation",
            f"{_ACTOR}.ppo_mini_batch_size",
            "It is the number of optimizer steps that a batch is split into, and not their size.",
        ),
        Equivalent("train.updates_per_batch", "num_iterations", f"{_ACTOR}.ppo_epochs"),
        Equivalent("plan.epochs", "num_train_epochs", "trainer.total_epochs"),
        Equivalent(
            "train.max_steps",
            "max_steps",
            "trainer.total_training_steps",
            "It only ends a run early, so raise `plan.epochs` for a longer one.",
        ),
        Equivalent(
            "train.kl",
            "beta",
            f"{_ACTOR}.kl_loss_coef {_ACTOR}.use_kl_loss algorithm.kl_ctrl.kl_coef algorithm.use_kl_in_reward",
            "The KL term is part of the loss, and never of the reward. A weight of 0 turns it off.",
        ),
        Equivalent("train.entropy", "entropy_coef", f"{_ACTOR}.entropy_coeff"),
        Equivalent(
            "train.clip_low",
            "epsilon",
            f"{_ACTOR}.clip_ratio_low {_ACTOR}.clip_ratio",
            "The upper bound does not follow it, so set `train.clip_high` too.",
        ),
        Equivalent("train.clip_high", "epsilon_high", f"{_ACTOR}.clip_ratio_high"),
        Equivalent(
            "train.importance_cap",
            "vllm_importance_sampling_clip_max vllm_importance_sampling_cap",
            "algorithm.rollout_correction.rollout_is_threshold",
            "It caps the weight of each token.",
        ),
        Equivalent("train.lora_rank", "lora_r use_peft peft_config", f"{_MODEL}.lora_rank", "A rank turns LoRA on."),
        Equivalent("train.lora_alpha", "lora_alpha", f"{_MODEL}.lora_alpha"),
        Equivalent(
            "", "lora_target_modules", f"{_MODEL}.target_modules", "LoRA adapts every linear layer but the head."
        ),
        Equivalent("train.critic", "", "critic.model.path"),
        Equivalent("train.critic_lr", "", "critic.optim.lr"),
        Equivalent("train.gae_lambda", "", "algorithm.lam"),
        Equivalent("train.value_clip", "", "critic.cliprange_value"),
    ),
    "Evaluation": (
        Equivalent("eval.samples", "num_generations_eval", f"{_ROLLOUT}.val_kwargs.n"),
        Equivalent(
            "eval.temperature", "", f"{_ROLLOUT}.val_kwargs.temperature", "With 0, each problem gets one greedy answer."
        ),
        Equivalent("eval.top_p", "", f"{_ROLLOUT}.val_kwargs.top_p"),
        Equivalent("eval.limit", "", "data.val_max_samples"),
        Equivalent("eval.every", "eval_steps eval_strategy", "trainer.test_freq", "It is a number of steps."),
        Equivalent("", "eval_on_start", "trainer.val_before_train", "The base model is always scored."),
    ),
    "Hardware": (
        Equivalent("resources.gpus", "", "trainer.n_gpus_per_node"),
        Equivalent(
            "resources.cluster", "", "trainer.nnodes", "It is a Ray cluster's address, and not a number of nodes."
        ),
        Equivalent("resources.sampler", "use_vllm", f"{_ROLLOUT}.name", "It is `vllm` or `torch`."),
        Equivalent(
            "resources.server",
            "vllm_mode vllm_server_base_url vllm_server_host vllm_server_port",
            "",
            "It is the server's whole URL. Without one, sgpo starts vLLM itself.",
        ),
        Equivalent("resources.server_timeout_seconds", "vllm_server_timeout", "", "It is the wait for one answer."),
        Equivalent("resources.tensor_parallel", "vllm_tensor_parallel_size", f"{_ROLLOUT}.tensor_model_parallel_size"),
        Equivalent(
            "resources.vllm.gpu_memory_utilization", "vllm_gpu_memory_utilization", f"{_ROLLOUT}.gpu_memory_utilization"
        ),
        Equivalent("resources.sequence_parallel", "", "actor_rollout_ref.actor.ulysses_sequence_parallel_size"),
        Equivalent("resources.vllm.max_num_seqs", "", f"{_ROLLOUT}.max_num_seqs"),
        Equivalent(
            "resources.micro_batch_tokens",
            "",
            f"{_ACTOR}.ppo_max_token_len_per_gpu {_ACTOR}.ppo_micro_batch_size_per_gpu {_ACTOR}.use_dynamic_bsz "
            f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu",
            "Micro-batches are always packed, so it counts tokens and not sequences.",
        ),
        Equivalent(
            "resources.activation_checkpointing", "gradient_checkpointing", f"{_MODEL}.enable_gradient_checkpointing"
        ),
        Equivalent("resources.compile", "torch_compile", f"{_ACTOR}.use_torch_compile"),
        Equivalent("resources.precision", "bf16 dtype", f"{_ROLLOUT}.dtype", "It is `bfloat16` or `float32`."),
        Equivalent(
            "resources.zero_stage",
            "deepspeed fsdp",
            f"{_ACTOR}.strategy",
            "Several GPUs train through DeepSpeed, whose stage 3 splits the weights as FSDP does.",
        ),
        Equivalent(
            "resources.offload",
            "",
            f"{_ACTOR}.fsdp_config.optimizer_offload {_ACTOR}.fsdp_config.param_offload",
            "It moves only the optimizer's state.",
        ),
    ),
    "Saving and logging": (
        Equivalent("name", "run_name", "trainer.experiment_name"),
        Equivalent(
            "log.wandb",
            "report_to",
            "trainer.project_name trainer.logger",
            "It is the project's name. `log.tensorboard` takes a folder.",
        ),
        Equivalent(
            "checkpoints.every_seconds",
            "save_steps save_strategy",
            "trainer.save_freq",
            "It counts seconds, and not steps.",
        ),
        Equivalent(
            "checkpoints.keep", "save_total_limit", "trainer.max_actor_ckpt_to_keep", "It is `last`, `epochs` or `all`."
        ),
        Equivalent(
            "",
            "output_dir",
            "trainer.default_local_dir",
            "Everything goes in the folder that `--store` names, and `sgpo export` writes the model where you want it.",
        ),
        Equivalent(
            "",
            "resume_from_checkpoint",
            "trainer.resume_mode trainer.resume_from_path",
            "The same command resumes a run, and `--from` goes on with other settings.",
        ),
        Equivalent("", "logging_steps", "", "Every step is logged."),
        Equivalent("", "log_completions", "trainer.rollout_data_dir", "`sgpo rollouts` shows what the model wrote."),
    ),
}
