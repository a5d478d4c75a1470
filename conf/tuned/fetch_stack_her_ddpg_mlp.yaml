# @package _global_
# Towers: first one cube with goals in the air, then two cubes, and then the task.
defaults: [scene/ddpg_mlp, _self_]
tuning: fetch_stack_her_ddpg_mlp
total_steps: 140_000
n_envs: 4
pass_mark: {success_rate: 0.8}
eval: {every: 35_000, episodes: 50}
log: {every: 5_000, info_keys: [placed_share]}
curriculum:
  - {kwargs: {n_objects: 1}, success_rate: 0.85, steps: 25_000, practice: {share: 0.8, offset: [0, 0, 0.2]}}
  - {kwargs: {n_objects: 2}, success_rate: 0.7, steps: 35_000}
policy: {net_arch: [192, 192, 192]}
algo:
  train_freq: 12
  n_steps: 3
  final_learning_rate: 5.0e-5
  action_penalty: 0.6
  exploration_noise: 0.15 # With more, the exploring hand topples the tower before it gets to the top cube.
  random_action_share: 0.02
buffer:
  n_sampled_goal: 3
  relay: {share: 0.2}
pipeline:
  action:
    rescale_action: {low: [-0.6, -0.6, -0.6, -1], high: [0.6, 0.6, 0.6, 1]}
