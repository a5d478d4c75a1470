# Deep deterministic policy gradient: off-policy, continuous actions.
name: ddpg
component: {target: graphher_cli.algorithms.DDPG, actions: [continuous]}
learning_rate: 1.0e-3
actor_learning_rate: null
gamma: 0.98
tau: 0.01
buffer_size: 1_000_000
learning_starts: 1_000
batch_size: 256
train_freq: 50
gradient_steps: ${updates_per_step:1} # This follows train_freq, unless it is set to a number.
n_steps: 1
bound_targets: true
action_penalty: 0.0
exploration_noise: 0.1
random_action_share: 0.0
policy_delay: 2
