# @package _global_
# FetchReach in a few hundred steps.
tuning: fetch_reach_her_ddpg_mlp
scene: null # There is nothing to push.
total_steps: 1_000
pass_mark: {success_rate: 0.98}
eval: {episodes: 100, workers: 1} # Each episode follows from its seed alone.
log: {every: 200}
policy:
  net_arch: [64, 64]
  actor_averaging: 0.02
algo:
  learning_starts: 100
  gradient_steps: ${updates_per_step:2}
  gamma: 0.9
  action_penalty: 0.1
