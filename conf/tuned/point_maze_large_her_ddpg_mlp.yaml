# @package _global_
# The learner's values stand here too, so that planner=null keeps them.
tuning: point_maze_large_her_ddpg_mlp
total_steps: 30_000
n_envs: 2
pass_mark: {success_rate: 0.95}
eval: {every: 15_000}
policy: {actor_averaging: 0.01}
algo:
  gamma: 0.97
  n_steps: 5
  gradient_steps: ${updates_per_step:0.2}
  exploration_noise: 0.0
  random_action_share: 0.0
  action_noise: {_target_: stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise, sigma: 0.3, theta: 0.1, dt: 1}
