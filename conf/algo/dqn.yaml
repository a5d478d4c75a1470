# Deep Q-network: off-policy, discrete actions.
name: dqn
component: {target: graphher_cli.algorithms.DQN, actions: [discrete]}
learning_rate: 1.0e-3
gamma: 0.98
tau: 1.0
target_update_interval: 250
buffer_size: 1_000_000
learning_starts: 1_000
batch_size: 256
train_freq: 50
gradient_steps: ${updates_per_step:0.5} # This follows train_freq, unless it is set to a number.
n_steps: 1
bound_targets: true
double_q: true
exploration_fraction: 0.1
exploration_final_eps: 0.1
