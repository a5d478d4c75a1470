# @package _global_
# Pendulum.
tuning: pendulum_replay_sac_mlp
total_steps: 8_000
pass_mark: {mean_return: -250}
policy: {net_arch: [64, 64]}
algo: {learning_starts: 400, tau: 0.02, n_steps: 2}
