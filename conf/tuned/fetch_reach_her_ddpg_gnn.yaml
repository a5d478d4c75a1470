# @package _global_
# FetchReach as an entity graph.
tuning: fetch_reach_her_ddpg_gnn
scene: null # There is nothing to push.
total_steps: 1_500
pass_mark: {success_rate: 0.95}
eval: {episodes: 100, workers: 1} # Each episode follows from its seed alone.
policy: {actor_averaging: 0.02}
algo: {action_penalty: 0.1, learning_starts: 200}
