# The options of TRL, verl and NeMo RL, and Omni's for them. Error messages and docs/migration-options.md come from it.
# A row holds options that mean the same, with spaces between them. A name also stands for all keys below it.
# `omni` is one or more options, `not needed` or `not supported`. After a change, run: python docs/generate_options.py

The model:
- trl: model_name_or_path
  verl: actor_rollout_ref.model.path
  nemo: policy.model_name
  omni: model.name_or_path
- verl: actor_rollout_ref.model.lora_adapter_path
  omni: model.name_or_path
  note: It takes an adapter's folder too.
- trl: teacher_model_name_or_path
  omni: model.teacher.name_or_path
  note: Add `--config distill.yaml` to train without rewards. See docs/distillation.md.
- trl: trust_remote_code
  verl: actor_rollout_ref.model.trust_remote_code
  omni: model.policy.trust_remote_code
- trl: bf16 fp16 dtype torch_dtype bf16_full_eval fp16_full_eval
  verl: actor_rollout_ref.rollout.dtype actor_rollout_ref.actor.fsdp_config.model_dtype
  nemo: policy.precision policy.generation.vllm_cfg.precision
  omni: trainer.precision
  note: Write `bf16-mixed` or `32-true`. There is no float16, and trained weights stay in float32.
- trl: attn_implementation
  omni: model.policy.fused_attention
  note: It is true or false, and on by default.
- trl: chat_template_kwargs
  verl: data.apply_chat_template_kwargs
  nemo: policy.tokenizer.chat_template_kwargs
  omni: model.policy.chat_template_kwargs
- trl: chat_template_path
  verl: actor_rollout_ref.model.custom_chat_template
  nemo: policy.tokenizer.chat_template
  omni: model.policy.chat_template
- verl: actor_rollout_ref.actor.freeze_vision_tower
  omni: model.policy.train_vision
  note: It is the opposite, and the tower is frozen by default.
- nemo: policy.megatron_cfg.freeze_moe_router
  omni: model.policy.freeze_router
- trl: use_peft
  nemo: policy.dtensor_cfg.lora_cfg.enabled
  omni: model.lora.rank
  note: A rank above 0 turns LoRA on, and so does `--config lora.yaml`.
- trl: lora_r
  verl: actor_rollout_ref.model.lora_rank
  nemo: policy.dtensor_cfg.lora_cfg.dim
  omni: model.lora.rank
- trl: lora_alpha
  verl: actor_rollout_ref.model.lora_alpha
  nemo: policy.dtensor_cfg.lora_cfg.alpha
  omni: model.lora.alpha
- trl: lora_dropout
  nemo: policy.dtensor_cfg.lora_cfg.dropout
  omni: model.lora.dropout
- trl: lora_target_modules lora_target_parameters
  verl: actor_rollout_ref.model.target_modules actor_rollout_ref.model.exclude_modules
  nemo: policy.dtensor_cfg.lora_cfg.target_modules
  omni: model.lora.targets
  note: List those to train, as `[q_proj, v_proj]`. Unset, it is all projections.
- trl: lora_modules_to_save use_rslora use_dora
  omni: not supported
  note: Omni trains plain LoRA adapters, or all weights.
- trl: load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage
  verl: actor_rollout_ref.rollout.quantization
  omni: not supported
  note: Omni does not quantize. To save memory, set `model.lora.rank` or `model.policy.activation_checkpointing`.
- trl: model_revision model_init_kwargs
  verl: actor_rollout_ref.model.override_config actor_rollout_ref.model.tokenizer_path data.tokenizer
  nemo: policy.tokenizer.name policy.hf_config_overrides
  omni: not supported
  note: Put that version of the model into a folder, and give it as `model.name_or_path`.

Data and rewards:
- trl: dataset_name datasets
  verl: data.train_files
  nemo: data.dataset_name data.train_data_path
  omni: data.train
  note: It takes a file, a folder or a hub name, or several as a mapping of names.
- verl: data.val_files
  nemo: data.val_data_path data.validation
  omni: data.val
- trl: dataset_config dataset_train_split
  nemo: data.train_split
  omni: data.train
  note: "Write `{NAME: {path: PATH, subset: SUBSET, split: SPLIT}}`."
- trl: dataset_test_split
  nemo: data.val_split
  omni: data.val
  note: "Write `{NAME: {path: PATH, split: SPLIT}}`."
- trl: test_split_size
  omni: data.val_fraction
- verl: data.val_max_samples
  nemo: grpo.max_val_samples
  omni: data.max_val_prompts
- verl: data.prompt_key data.image_key data.video_key
  nemo: data.input_key data.output_key
  omni: data.columns
  note: "Write such as `{question: problem, answer: label}`. The usual names need none."
- nemo: data.prompt_file
  omni: data.prompt_template
  note: It takes the text itself, with `{question}` in it.
- nemo: data.system_prompt_file
  omni: data.system_prompt
  note: It takes the text itself.
- trl: shuffle_dataset
  omni: data.shuffle
- trl: max_prompt_length vllm_max_model_length
  verl: data.max_prompt_length actor_rollout_ref.rollout.prompt_length actor_rollout_ref.rollout.max_model_len
  nemo: policy.max_total_sequence_length data.max_input_seq_length policy.generation.vllm_cfg.max_model_len
  omni: model.policy.context_length
  note: It limits prompt plus response.
- verl: data.filter_overlong_prompts data.filter_overlong_prompts_workers data.truncation
  omni: not needed
  note: Prompts are never cut. Those that leave no room in `model.policy.context_length` are dropped and counted.
- trl: reward_funcs
  verl: custom_reward_function reward.custom_reward_function
  nemo: env
  omni: data.rewards
  note: Give a built-in reward's name, or `file.py:name`. Functions written for TRL or verl run as they are.
- trl: reward_weights
  omni: data.rewards
  note: "Write `[{name: A, weight: 2}, {name: B, weight: 1}]`. The weights are divided by their sum."
- trl: reward_model_name_or_path
  verl: reward_model
  omni: data.rewards
  note: "Write `[{name: reward_model, options: {name_or_path: MODEL}}]`. For a generative one, see docs/judge.md."
- trl: remove_unused_columns
  verl: data.return_raw_chat data.reward_fn_key
  omni: not needed
  note: Your rewards can read every column.
- trl: dataset_streaming streaming
  verl: data.train_max_samples data.custom_cls data.sampler
  omni: not supported
  note: A data set is read whole. Its `processor` can change rows or leave them out.

Batches and the length of a run:
- trl: num_generations
  verl: actor_rollout_ref.rollout.n
  nemo: grpo.num_generations_per_prompt
  omni: model.rollout.group_size
- verl: data.train_batch_size data.gen_batch_size
  nemo: grpo.num_prompts_per_step
  omni: data.prompts_per_step
- trl: generation_batch_size
  omni: data.prompts_per_step
  note: It counts prompts, so divide by the size of a group.
- trl: per_device_train_batch_size gradient_accumulation_steps
  omni: data.prompts_per_step
  note: Multiply batch size, accumulation steps and devices, and divide by the size of a group.
    `model.policy.micro_batch_tokens` decides the memory.
- trl: steps_per_generation
  nemo: policy.train_global_batch_size
  omni: model.optimizer.rollouts_per_update
  note: It counts the responses of one update, over all devices. Unset, a step makes one update.
- verl: actor_rollout_ref.actor.ppo_mini_batch_size
  omni: model.optimizer.rollouts_per_update
  note: It counts responses, so multiply by the size of a group.
- trl: auto_find_batch_size
  verl: actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu actor_rollout_ref.actor.ppo_micro_batch_size
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu actor_rollout_ref.actor.use_dynamic_bsz
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu
  nemo: policy.train_micro_batch_size policy.logprob_batch_size policy.dynamic_batching policy.sequence_packing
  omni: model.policy.micro_batch_tokens
  note: Every forward pass is filled up to this many tokens. It never changes the gradient.
- trl: num_iterations
  verl: actor_rollout_ref.actor.ppo_epochs
  omni: not supported
  note: Each response is trained on once. `model.optimizer.rollouts_per_update` splits a step into several updates.
- trl: max_steps
  verl: trainer.total_training_steps
  nemo: grpo.max_num_steps
  omni: trainer.max_steps
  note: A step is one round of sampling, with all its updates.
- trl: num_train_epochs
  verl: trainer.total_epochs
  nemo: grpo.max_num_epochs
  omni: trainer.max_epochs
- trl: seed data_seed
  verl: data.seed
  nemo: grpo.seed
  omni: seed_everything
- trl: full_determinism
  omni: trainer.deterministic

Sampling:
- trl: max_completion_length
  verl: data.max_response_length actor_rollout_ref.rollout.response_length
  nemo: policy.generation.max_new_tokens grpo.reward_shaping.max_response_length
  omni: model.rollout.max_new_tokens
- trl: temperature
  verl: actor_rollout_ref.rollout.temperature
  nemo: policy.generation.temperature
  omni: model.rollout.temperature
- verl: actor_rollout_ref.rollout.val_kwargs.temperature actor_rollout_ref.rollout.val_kwargs.do_sample
  omni: model.rollout.val_temperature
  note: 0 is greedy. Unset, validation samples as training does.
- trl: top_p
  verl: actor_rollout_ref.rollout.top_p actor_rollout_ref.rollout.val_kwargs.top_p
  nemo: policy.generation.top_p
  omni: model.rollout.val_top_p
  note: It holds for validation and evaluation. Training samples from the whole distribution.
- trl: top_k
  verl: actor_rollout_ref.rollout.top_k actor_rollout_ref.rollout.val_kwargs.top_k
  nemo: policy.generation.top_k
  omni: model.rollout.val_top_k
  note: It holds for validation and evaluation, and 0 turns it off.
- trl: min_p
  omni: model.rollout.val_min_p
  note: It holds for validation and evaluation.
- nemo: policy.generation.stop_strings
  omni: model.rollout.stop
- trl: repetition_penalty generation_kwargs vllm_structured_outputs_regex
  verl: actor_rollout_ref.rollout.ignore_eos
  nemo: policy.generation.stop_token_ids
  omni: not supported
  note: Sampling has only the options of `model.rollout`, such as `model.rollout.stop`.
- trl: num_generations_eval
  verl: actor_rollout_ref.rollout.val_kwargs.n
  omni: not supported
  note: Validation samples one response for each prompt. `omni eval RUN --samples N` samples more.
- verl: algorithm.filter_groups.enable algorithm.filter_groups.metric
  nemo: grpo.use_dynamic_sampling
  omni: model.rollout.dynamic_sampling
  note: Write `reward` or `correctness`.
- verl: algorithm.filter_groups.max_num_gen_batches
  nemo: grpo.dynamic_sampling_max_gen_batches
  omni: model.rollout.max_draws
- verl: actor_rollout_ref.actor.router_replay actor_rollout_ref.rollout.enable_rollout_routing_replay
  omni: model.rollout.routing_replay
  note: Write `old_policy` or `engine`.
- trl: max_tool_calling_iterations
  verl: actor_rollout_ref.rollout.multi_turn.max_assistant_turns actor_rollout_ref.rollout.multi_turn.max_user_turns
  nemo: grpo.max_rollout_turns
  omni: model.rollout.max_turns
  note: It counts the model's turns, with the last, whose calls are not run. Add 1 to TRL's value.
- verl: actor_rollout_ref.rollout.multi_turn.format
  omni: model.policy.tool_format
  note: The default follows the chat template. Write `json` for hermes, and `xml` for qwen3_coder.
- verl: actor_rollout_ref.rollout.multi_turn.max_parallel_calls
  omni: data.tool_limits.calls_per_turn
- verl: actor_rollout_ref.rollout.multi_turn.max_tool_response_length
  omni: data.tool_limits.result_characters
- verl: actor_rollout_ref.rollout.multi_turn actor_rollout_ref.rollout.agent
  omni: data.tools data.environment
  note: Either makes rollouts episodes. Tools are typed functions, and an environment is a class.

The engine:
- trl: use_vllm vllm_mode
  verl: actor_rollout_ref.rollout.name actor_rollout_ref.hybrid_engine
  nemo: policy.generation.backend policy.generation.colocated.enabled
  omni: model.engine
  note: "`vllm` shares the trainer's GPUs, `server` has its own, and `torch` needs no vLLM. There is no SGLang."
- trl: vllm_gpu_memory_utilization
  verl: actor_rollout_ref.rollout.gpu_memory_utilization
  nemo: policy.generation.vllm_cfg.gpu_memory_utilization
  omni: model.vllm.gpu_memory_utilization
- trl: vllm_tensor_parallel_size
  verl: actor_rollout_ref.rollout.tensor_model_parallel_size
  nemo: policy.generation.vllm_cfg.tensor_parallel_size
  omni: model.vllm.tensor_parallel_size
- verl: actor_rollout_ref.rollout.enforce_eager
  nemo: policy.generation.vllm_cfg.enforce_eager
  omni: model.vllm.enforce_eager
- verl: actor_rollout_ref.rollout.enable_prefix_caching
  omni: model.vllm.prefix_caching
- verl: actor_rollout_ref.rollout.engine_kwargs actor_rollout_ref.rollout.max_num_seqs
    actor_rollout_ref.rollout.max_num_batched_tokens actor_rollout_ref.rollout.enable_chunked_prefill
  nemo: policy.generation.vllm_kwargs
  omni: model.vllm.engine_kwargs
  note: It takes a mapping of vLLM's own arguments.
- trl: vllm_server_base_url vllm_server_host vllm_server_port
  omni: model.server.urls
  note: Start the servers with `omni serve`, and set `model.engine` to `server`.
- trl: vllm_server_timeout
  omni: model.server.start_timeout
- nemo: policy.generation.colocated.resources
  omni: model.server.nodes
- nemo: grpo.async_grpo
  omni: model.rollout.max_age
  note: Above 0, servers sample while the trainer works.
- nemo: grpo.async_grpo.in_flight_weight_updates
  omni: model.server.in_flight_updates
- trl: vllm_enable_sleep_mode
  verl: actor_rollout_ref.rollout.free_cache_engine
  omni: not needed
  note: On a GPU, vLLM always sleeps while the trainer works.

Advantages and the loss:
- trl: loss_type
  omni: model.loss.aggregation model.loss.surrogate
  note: "`dapo` is the aggregation `token`, `grpo` is `sequence`, and `dr_grpo` is `constant`. docs/migration.md has the rest."
- verl: actor_rollout_ref.actor.loss_agg_mode
  nemo: loss_fn.token_level_loss
  omni: model.loss.aggregation
  note: Write `token` for a mean over tokens, `sequence` for a mean of means, or `constant` as in Dr. GRPO.
- verl: actor_rollout_ref.actor.policy_loss
  omni: model.loss.surrogate model.loss.ratio_level
  note: The overlays `gspo.yaml` and `cispo.yaml` set them.
- trl: importance_sampling_level
  nemo: loss_fn.sequence_level_importance_ratios
  omni: model.loss.ratio_level
  note: "`sequence` needs the same in `model.loss.aggregation`. See docs/migration.md."
- trl: scale_rewards
  omni: model.advantage.normalize_by_std
  note: True is `group`, and false is `none`. See docs/migration.md.
- verl: algorithm.norm_adv_by_std_in_grpo
  nemo: grpo.normalize_rewards
  omni: model.advantage.normalize_by_std
- trl: multi_objective_aggregation
  omni: model.advantage.estimator
  note: "`normalize_then_sum` is `gdpo`."
- verl: algorithm.adv_estimator
  nemo: grpo.adv_estimator
  omni: model.advantage.estimator
  note: It is `grpo`, `reinforce_plus_plus` or `gdpo`. RLOO is `--config rloo.yaml`. There is no GAE.
- nemo: grpo.use_leave_one_out_baseline
  omni: model.advantage.leave_one_out
- nemo: grpo.advantage_clip_low grpo.advantage_clip_high
  omni: model.advantage.lower_bound model.advantage.upper_bound
- trl: epsilon
  verl: actor_rollout_ref.actor.clip_ratio
  omni: model.loss.clip_low model.loss.clip_high
  note: Set both.
- verl: actor_rollout_ref.actor.clip_ratio_low
  nemo: loss_fn.ratio_clip_min
  omni: model.loss.clip_low
- trl: epsilon_high
  verl: actor_rollout_ref.actor.clip_ratio_high
  nemo: loss_fn.ratio_clip_max
  omni: model.loss.clip_high
- trl: delta
  verl: actor_rollout_ref.actor.clip_ratio_c
  nemo: loss_fn.ratio_clip_c
  omni: model.loss.dual_clip
- trl: beta
  verl: actor_rollout_ref.actor.kl_loss_coef algorithm.kl_ctrl.kl_coef
  nemo: loss_fn.reference_policy_kl_penalty
  omni: model.loss.kl_coefficient
- verl: actor_rollout_ref.actor.use_kl_loss
  omni: model.loss.kl_coefficient
  note: A coefficient above 0 turns the penalty on.
- verl: actor_rollout_ref.actor.kl_loss_type algorithm.kl_penalty
  nemo: loss_fn.reference_policy_kl_type
  omni: model.loss.kl_estimator
  note: It is `k1`, `k2` or `k3`, which verl also calls `kl`, `mse` and `low_var_kl`.
- verl: algorithm.use_kl_in_reward
  nemo: loss_fn.use_kl_in_reward
  omni: model.advantage.kl_in_reward
  note: It needs the estimator `reinforce_plus_plus`.
- trl: use_bias_correction_kl
  nemo: loss_fn.use_on_policy_kl_approximation
  omni: model.loss.kl_on_policy_weighting
- nemo: loss_fn.kl_input_clamp_value
  omni: model.loss.kl_input_clamp
- nemo: loss_fn.kl_output_clamp_value
  omni: model.loss.kl_output_clamp
- nemo: loss_fn.force_on_policy_ratio
  omni: model.loss.force_on_policy
- trl: vllm_importance_sampling_correction
  verl: algorithm.rollout_correction.rollout_is
  nemo: loss_fn.use_importance_sampling_correction
  omni: model.loss.importance_correction
- trl: vllm_importance_sampling_mode
  verl: algorithm.rollout_correction.rollout_rs
  nemo: loss_fn.truncated_importance_sampling_type
  omni: model.loss.truncation
  note: It is `clamp`, `drop_tokens` or `drop_sequences`.
- trl: vllm_importance_sampling_clip_max vllm_importance_sampling_cap
  verl: algorithm.rollout_correction.rollout_is_threshold
  nemo: loss_fn.truncated_importance_sampling_ratio
  omni: model.loss.truncation_max
- trl: vllm_importance_sampling_clip_min
  nemo: loss_fn.truncated_importance_sampling_ratio_min
  omni: model.loss.truncation_min
- nemo: grpo.seq_logprob_error_threshold
  omni: model.loss.sequence_error_threshold
- trl: mask_truncated_completions
  nemo: grpo.overlong_filtering
  omni: model.loss.mask_truncated
- verl: reward_model.overlong_buffer
  nemo: grpo.reward_shaping
  omni: model.shaping.overlong_penalty model.shaping.overlong_buffer
  note: The buffer is a share of the token limit, not a number of tokens.
- nemo: grpo.reward_scaling
  omni: model.shaping.source_range model.shaping.target_range
- trl: entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    top_entropy_quantile router_aux_loss_coef label_smoothing_factor neftune_noise_alpha off_policy_mask_threshold
    sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
  verl: actor_rollout_ref.actor.entropy_coeff
  omni: not supported
  note: "`omni fit --help loss` lists what the loss has."
- trl: sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
  verl: algorithm.kl_ctrl
  omni: not supported
  note: The KL penalty has a fixed weight, and is always towards the initial model.
- verl: critic trainer.critic_warmup algorithm.gamma algorithm.lam
  omni: not supported
  note: Omni trains no critic.

The optimizer:
- trl: learning_rate
  verl: actor_rollout_ref.actor.optim.lr
  nemo: policy.optimizer.kwargs.lr policy.megatron_cfg.optimizer.lr
  omni: model.optimizer.learning_rate
- trl: weight_decay
  verl: actor_rollout_ref.actor.optim.weight_decay
  nemo: policy.optimizer.kwargs.weight_decay policy.megatron_cfg.optimizer.weight_decay
  omni: model.optimizer.weight_decay
- trl: adam_beta1 adam_beta2
  verl: actor_rollout_ref.actor.optim.betas
  nemo: policy.optimizer.kwargs.betas policy.megatron_cfg.optimizer.adam_beta1 policy.megatron_cfg.optimizer.adam_beta2
  omni: model.optimizer.betas
  note: Write both, as `[0.9, 0.999]`.
- trl: adam_epsilon
  nemo: policy.optimizer.kwargs.eps policy.megatron_cfg.optimizer.adam_eps
  omni: model.optimizer.eps
- trl: max_grad_norm
  verl: actor_rollout_ref.actor.grad_clip actor_rollout_ref.actor.optim.clip_grad
  nemo: policy.max_grad_norm
  omni: model.optimizer.max_grad_norm
- trl: warmup_steps warmup_ratio
  verl: actor_rollout_ref.actor.optim.lr_warmup_steps actor_rollout_ref.actor.optim.lr_warmup_steps_ratio
  nemo: policy.megatron_cfg.scheduler.lr_warmup_iters
  omni: model.optimizer.warmup_steps
  note: It is a number of steps, never a share.
- trl: lr_scheduler_type
  verl: actor_rollout_ref.actor.optim.lr_scheduler_type actor_rollout_ref.actor.optim.warmup_style
  nemo: policy.scheduler policy.megatron_cfg.scheduler
  omni: model.optimizer.schedule
  note: It is `constant` or `cosine`, after `model.optimizer.warmup_steps`.
- trl: lr_scheduler_kwargs
  verl: actor_rollout_ref.actor.optim.min_lr_ratio
  nemo: policy.megatron_cfg.optimizer.min_lr
  omni: model.optimizer.final_learning_rate
  note: It is the rate at which the cosine ends.
- trl: optim
  verl: actor_rollout_ref.actor.optim.optimizer actor_rollout_ref.actor.optim.optimizer_impl
  nemo: policy.optimizer.name
  omni: model.optimizer.class_path
  note: Name a class, such as `torch.optim.SGD`. Unset, it is AdamW.
- trl: optim_args
  verl: actor_rollout_ref.actor.optim.override_optimizer_config
  nemo: policy.optimizer.kwargs
  omni: model.optimizer.init_args

Hardware and memory:
- verl: trainer.n_gpus_per_node
  nemo: cluster.gpus_per_node
  omni: trainer.devices
- verl: trainer.nnodes
  nemo: cluster.num_nodes
  omni: trainer.num_nodes
- trl: use_cpu
  verl: trainer.device
  omni: trainer.accelerator
  note: Write `cpu` or `gpu`.
- trl: deepspeed fsdp fsdp_config
  verl: actor_rollout_ref.actor.strategy
  nemo: policy.dtensor_cfg.enabled
  omni: trainer.strategy
  note: Write `fsdp`, or `deepspeed_stage_1` to `deepspeed_stage_3`. They take no file of settings.
- trl: gradient_checkpointing gradient_checkpointing_kwargs
  verl: actor_rollout_ref.model.enable_gradient_checkpointing
  nemo: policy.dtensor_cfg.activation_checkpointing policy.megatron_cfg.activation_checkpointing
  omni: model.policy.activation_checkpointing
- verl: actor_rollout_ref.actor.fsdp_config.param_offload actor_rollout_ref.actor.fsdp_config.optimizer_offload
    actor_rollout_ref.ref.fsdp_config.param_offload
  omni: model.sharding.offload_by_phase
- verl: actor_rollout_ref.actor.fsdp_config.offload_policy
  nemo: policy.dtensor_cfg.cpu_offload
  omni: model.sharding.cpu_offload
- verl: actor_rollout_ref.actor.fsdp_config.fsdp_size
  omni: model.sharding.shard_group_size
- nemo: policy.megatron_cfg.expert_model_parallel_size
  omni: model.sharding.expert_parallel_size
- trl: torch_compile torch_compile_backend torch_compile_mode
  verl: actor_rollout_ref.actor.use_torch_compile
  omni: model.policy.compile
  note: It is true or false.
- trl: use_liger_kernel liger_kernel_config
  verl: actor_rollout_ref.model.use_liger actor_rollout_ref.model.use_fused_kernels
  nemo: policy.logprob_chunk_size
  omni: model.policy.head_chunk_tokens
  note: There are no Liger kernels, but the output head always works in chunks.
- verl: actor_rollout_ref.model.use_remove_padding
  omni: not needed
  note: Samples are packed wherever the model allows it.
- trl: parallelism_config
  verl: actor_rollout_ref.actor.ulysses_sequence_parallel_size
  nemo: policy.dtensor_cfg.context_parallel_size policy.megatron_cfg.context_parallel_size
  omni: model.sharding.context_parallel_size
  note: It is the number of ranks that split a sequence. Short samples still run whole.
- verl: actor_rollout_ref.actor.megatron
  nemo: policy.megatron_cfg policy.dtensor_cfg.tensor_parallel_size policy.dtensor_cfg.sequence_parallel
  omni: not supported
  note: The trainer shards weights and experts, by `trainer.strategy`. It has no tensor or pipeline parallelism.

Validation, checkpoints and logs:
- trl: output_dir
  verl: trainer.default_local_dir
  nemo: checkpointing.checkpoint_dir logger.log_dir
  omni: trainer.default_root_dir
- trl: eval_steps eval_strategy
  verl: trainer.test_freq
  nemo: grpo.val_period
  omni: trainer.val_check_interval
  note: It counts steps.
- trl: do_eval
  omni: data.val_fraction
  note: Validation is on by default, and 0 turns it off.
- trl: eval_on_start
  verl: trainer.val_before_train
  nemo: grpo.val_at_start
  omni: trainer.num_sanity_val_steps
  note: The default, -1, validates before the first step, and 0 does not.
- verl: trainer.val_only
  omni: not needed
  note: Run `omni eval` or `omni validate`.
- trl: save_steps
  verl: trainer.save_freq
  nemo: checkpointing.save_period
  omni: checkpoint.every_n_steps
- trl: save_strategy
  nemo: checkpointing.enabled
  omni: trainer.enable_checkpointing
  note: False writes none. Otherwise `checkpoint.every_n_steps` applies.
- trl: save_total_limit
  verl: trainer.max_actor_ckpt_to_keep
  nemo: checkpointing.keep_top_k
  omni: checkpoint.keep
- trl: save_only_model
  verl: actor_rollout_ref.actor.checkpoint.save_contents
  omni: checkpoint.weights_only
- trl: metric_for_best_model load_best_model_at_end
  nemo: checkpointing.metric_name
  omni: checkpoint.monitor
  note: The best checkpoints are kept, and `omni export RUN OUT --step N` writes one.
- trl: greater_is_better
  nemo: checkpointing.higher_is_better
  omni: checkpoint.mode
  note: Write `max` or `min`.
- nemo: checkpointing.checkpoint_must_save_by
  omni: checkpoint.must_save_by
  note: Write a duration with units, such as `3h45m`.
- trl: resume_from_checkpoint
  verl: trainer.resume_mode trainer.resume_from_path
  omni: ckpt_path
  note: It branches from another run. The same command resumes its own run without it.
- trl: report_to run_name project
  verl: trainer.logger trainer.project_name trainer.experiment_name
  nemo: logger.wandb_enabled logger.mlflow_enabled logger.tensorboard_enabled logger.wandb logger.mlflow
  omni: trainer.logger
  note: Name a class, as in `--trainer.logger WandbLogger --trainer.logger.project NAME`. TensorBoard is on already.
- trl: logging_steps logging_strategy logging_first_step
  omni: not needed
  note: Every step is logged.
- trl: log_completions num_completions_to_print
  nemo: logger.num_val_samples_to_print
  omni: log.completions
  note: It is the number of a training step's responses to show.
- verl: trainer.rollout_data_dir
  omni: log.train_groups
  note: The responses to this many prompts of each step are saved in the run folder.
- verl: trainer.log_val_generations trainer.validation_data_dir
  omni: log.val_groups
- trl: disable_tqdm
  omni: trainer.enable_progress_bar
  note: It is the opposite.
- trl: push_to_hub hub_model_id hub_token hub_private_repo hub_strategy hub_always_push hub_revision
    log_completions_hub_repo
  verl: trainer.default_hdfs_dir
  omni: not supported
  note: Omni uploads nothing. Run `omni export RUN OUT`, and upload that folder.

The rest:
- nemo: defaults
  omni: not needed
  note: Give several recipes, as `--config base.yaml --config mine.yaml`.
- trl: lora_task_type do_train disable_dropout ds3_gather_for_generation pad_to_multiple_of vllm_group_port use_cache
    average_tokens_across_devices per_device_eval_batch_size eval_accumulation_steps enable_jit_checkpoint local_rank
    ignore_bias_buffers dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order ddp_find_unused_parameters
    ddp_backend restore_callback_states_from_checkpoint
  verl: data.val_batch_size data.dataloader_num_workers actor_rollout_ref.rollout.calculate_log_probs
    actor_rollout_ref.rollout.load_format trainer.balance_batch ray_kwargs
  nemo: grpo.val_batch_size policy.generation_batch_size policy.make_sequence_length_divisible_by
  omni: not needed
  note: Omni sees to this itself.
- trl: cast_lm_head_to_fp32 cache_implementation vllm_model_impl use_transformers_continuous_batching
    transformers_continuous_batching_config use_transformers_paged log_multimodal log_unique_prompts
    optim_target_modules tf32 torch_empty_cache_steps log_on_each_node logging_nan_inf_filter
    include_num_input_tokens_seen log_level log_level_replica trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_delay prediction_loss_only eval_do_concat_batches eval_use_gather_object
    include_for_metrics batch_eval_metrics save_on_each_node ignore_data_skip accelerator_config label_names
    train_sampling_strategy length_column_name ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_timeout
    debug skip_memory_metrics do_predict
  omni: not supported
