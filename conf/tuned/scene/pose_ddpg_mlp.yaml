# @package _global_
# DDPG on a scene whose goal holds the object's angle.
defaults: [ddpg_mlp, _self_]
tuning: scene/pose_ddpg_mlp
algo:
  gamma: 0.97
  gradient_steps: ${updates_per_step:0.6}
  action_penalty: 0.02
  random_action_share: 0.03
  exploration_noise: 0.15
  action_noise: {_target_: stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise, sigma: 0.1, theta: 0.3, dt: 1}
