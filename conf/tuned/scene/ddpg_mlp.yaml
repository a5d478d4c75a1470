# @package _global_
# DDPG on any task with a scene.
defaults: [any, _self_]
tuning: scene/ddpg_mlp
policy: {net_arch: [128, 128, 128], actor_averaging: 0.01}
algo: {gamma: auto, action_penalty: 0.4, random_action_share: 0.1}
