# @package _global_
# DDPG on a scene whose goal holds the object's angle.
defaults: [ddpg_mlp, _self_]
tuning: scene/pose_ddpg_mlp
policy: {net_arch: [192, 192, 192]}
algo:
  gradient_steps: 30
  gamma: 0.97
  action_penalty: 0.005
  random_action_share: 0.0
  exploration_noise: 0.0
  action_noise: {_target_: graphher_cli.algorithms.exploration.VariedNoise, sigma: 0.25, theta: 0.5, dt: 1}
