# @package _global_
# Noise that keeps its direction for a while shows what an action does to a body with momentum.
defaults: [discrete, _self_]
algo:
  action_noise: {_target_: stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise, sigma: 0.3, theta: 0.1, dt: 1}
