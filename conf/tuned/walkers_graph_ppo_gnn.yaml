# @package _global_
# Three walkers. Each env keeps one body, or HalfCheetah, which never falls, would take most of the steps.
tuning: walkers_graph_ppo_gnn
total_steps: 1_000_000
n_envs: 24
eval: {every: 250_000, episodes: 6}
log: {every: 20_000}
env:
  per_env_kwargs: [{bodies: Hopper-v5}, {bodies: Walker2d-v5}, {bodies: HalfCheetah-v5}]
policy: {log_std_init: -0.7, context: true}
algo: {learning_rate: 6.0e-4, final_learning_rate: 5.0e-5, gamma: 0.99, n_steps: 128, batch_size: 256, n_epochs: 5}
pipeline:
  learner:
    reward_scale: {scale: 0.02}
