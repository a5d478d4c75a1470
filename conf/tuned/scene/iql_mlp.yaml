# @package _global_
# IQL on any task with a scene.
defaults: [any, _self_]
tuning: scene/iql_mlp
policy: {net_arch: [128, 128, 128]}
algo: {cloning_weight: 10.0, temperature: 3.0}
