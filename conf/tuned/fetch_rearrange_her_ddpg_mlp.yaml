# @package _global_
# Rearranging cubes. Half of the training envs crowd them, as a table with more cubes would.
defaults: [scene/ddpg_mlp, _self_]
tuning: fetch_rearrange_her_ddpg_mlp
total_steps: 80_000
n_envs: 4
pass_mark: {success_rate: 0.9}
eval: {every: 40_000, episodes: 50}
log: {info_keys: [placed_share]}
env:
  per_env_kwargs: [{}, {}, {spread: 0.11}, {spread: 0.08}]
curriculum: # Short episodes bring the hand back to the table more often, until it has learnt to go there.
  - {kwargs: {n_objects: 1, spread: 0.15}, steps: 3_000}
policy: {net_arch: [256, 256, 256], value_range: [-60, 0]} # That is 1 / (1 - gamma), and the focus's costs.
algo:
  train_freq: 12
  gradient_steps: ${updates_per_step:1}
  gamma: 0.98
  final_learning_rate: 1.0e-4
  random_action_share: 0.05
buffer:
  relay: {guide_share: 0.4}
pipeline:
  env:
    focus: {setback: 6}
  action: # At full speed, the arm knocks cubes off the table.
    rescale_action: {low: [-0.6, -0.6, -0.5, -1], high: [0.6, 0.6, 0.6, 1]}
