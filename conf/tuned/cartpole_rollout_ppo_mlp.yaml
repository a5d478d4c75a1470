# @package _global_
# CartPole, from RL Zoo's values for PPO.
tuning: cartpole_rollout_ppo_mlp
total_steps: 60_000
n_envs: 8
pass_mark: {success_rate: 0.9}
eval: {every: 20_000}
pipeline: {input: {normalise: null}}
policy: {net_arch: [64, 64]}
algo: {n_steps: 32, batch_size: 256, n_epochs: 20, gamma: 0.98, gae_lambda: 0.8, learning_rate: 1.0e-3, final_learning_rate: 0.0}
