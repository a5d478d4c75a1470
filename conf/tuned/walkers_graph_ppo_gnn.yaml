# @package _global_
# Three walkers. Each env keeps one body; otherwise HalfCheetah, which never falls, would take most of the steps.
tuning: walkers_graph_ppo_gnn
total_steps: 1_350_000
n_envs: 24
eval: {every: 450_000, episodes: 6}
pass_mark: {mean_return: 2500}
log: {every: 30_000}
env:
  per_env_kwargs: [{bodies: Hopper-v5}, {bodies: Walker2d-v5}, {bodies: HalfCheetah-v5}]
  training_episode_steps: [null, null, 100] # In long episodes, HalfCheetah mostly learns to crawl on its back.
policy: {layer: keyed, changing: [0, 1, 2], width: 128, log_std_init: -0.7}
algo:
  learning_rate: 3.5e-4
  final_learning_rate: 2.0e-5
  final_log_std: -1.5 # If the noise were learnt, HalfCheetah would shrink it before the others can walk.
  gamma: 0.99
  final_gamma: 0.996 # Otherwise the others may settle for a sprint that ends in a fall.
  gae_lambda: 0.97
  n_steps: 128
  batch_size: 256
  n_epochs: 5
pipeline:
  input:
    normalise_by_kind: {indices: [0, 1, 2], keys: [root], before: normalise}
  learner:
    reward_scale: {scale: [0.02, 0.02, 0.008]} # One for each body, so that HalfCheetah's returns do not dominate.
