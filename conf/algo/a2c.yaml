# Advantage actor-critic: on-policy, any action.
name: a2c
component: {target: graphher_cli.algorithms.A2C, actions: [continuous, discrete, other], on_policy: true}
learning_rate: 7.0e-4
gamma: 0.99
gae_lambda: 1.0
n_steps: 16
ent_coef: 0.0
