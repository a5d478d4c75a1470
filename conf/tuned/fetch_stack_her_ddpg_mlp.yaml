# @package _global_
# Towers, from guided play.
defaults: [scene/ddpg_mlp, _self_]
tuning: fetch_stack_her_ddpg_mlp
total_steps: 25_000
n_envs: 4
pass_mark: {success_rate: 0.8}
eval: {every: 12_500, episodes: 50}
log: {every: 5_000, info_keys: [placed_share]}
policy: {net_arch: [192, 192, 192]}
algo:
  train_freq: 12
  gradient_steps: ${updates_per_step:0.5}
  policy_delay: 1
  final_learning_rate: 1.0e-4
  exploration_noise: 0.05 # With more, the exploring hand topples the tower before it gets to the top cube.
  random_action_share: 0.0
buffer:
  n_sampled_goal: 1
  relay: {share: 0.1}
