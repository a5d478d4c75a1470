# Implicit Q-learning: for datasets, off-policy, continuous actions.
defaults: [ddpg, _self_]
name: iql
component: {target: graphher_cli.algorithms.IQL}
