# @package _global_
# FetchPush as a graph of gripper and object, with the MLP's relay, symmetry and frame.
tuning: fetch_push_her_ddpg_gnn
defaults: [parts/fetch_object, _self_]
total_steps: 10_000
pass_mark: {success_rate: 0.8}
eval: {every: 5_000, episodes: 50}
policy: {net_arch: null, depth: 1}
algo: {batch_size: 128}
pipeline:
  input:
    entity_graph:
      before: select
      goal: object
      entities:
        gripper: {position: [0, 1, 2], features: [9, 10, 20, 21, 22, 23, 24]}
        object: {position: [3, 4, 5], features: [6, 7, 8, 14, 15, 16, 17, 18, 19]}
    select: {indices: null}
