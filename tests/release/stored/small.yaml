model:
  name_or_path: small-omni
  rollout: {group_size: 4, max_new_tokens: 4, val_temperature: 0}
  optimizer: {learning_rate: 0.01, rollouts_per_update: 8}
data:
  prompts_per_step: 4
  max_val_prompts: 4
  rewards: [{name: 'reward.py:letters', workers: 0}]
trainer: {max_steps: 3}
checkpoint: {every_n_steps: 2}
log: {train_groups: 4, val_groups: 1, preview_mib: 0.002}
