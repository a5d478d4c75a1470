# Proximal policy optimisation: on-policy, any action.
name: ppo
component: {target: graphher_cli.algorithms.PPO, actions: [continuous, discrete, other], on_policy: true}
learning_rate: 3.0e-4
gamma: 0.99
gae_lambda: 0.95
n_steps: 2048
batch_size: 128
n_epochs: 10
clip_range: 0.2
ent_coef: 0.0
