# @package _global_
# FetchPickAndPlace with relay, symmetry and an object-centred frame.
tuning: fetch_pick_and_place_her_ddpg_mlp
defaults: [parts/fetch_object, _self_]
total_steps: 40_000
pass_mark: {success_rate: 0.9}
eval: {every: 10_000, episodes: 50}
