# @package _global_
# Any one of Meta-World's tasks.
defaults: [scene/flag_ddpg_mlp, _self_]
tuning: metaworld_her_ddpg_mlp
scene: {} # The env's own, with any of the user's keys laid over it.
total_steps: 25_000
pass_mark: {success_rate: 0.8}
eval: {every: 12_500}
