# @package _global_
# FetchPush with relay, symmetry and an object-centred frame.
tuning: fetch_push_her_ddpg_mlp
defaults: [parts/fetch_object, _self_]
total_steps: 12_000
pass_mark: {success_rate: 0.9}
eval: {every: 4_000, episodes: 50}
