# Twin delayed DDPG: off-policy, continuous actions.
defaults: [ddpg, _self_]
name: td3
component: {target: graphher_cli.algorithms.TD3}
target_policy_noise: 0.2
target_noise_clip: 0.5
