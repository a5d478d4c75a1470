# @package _global_
# Routing on graphs.
tuning: graph_route_graph_ppo_gnn
total_steps: 32_768
pass_mark: {success_rate: 0.9}
eval: {every: 16_384, episodes: 100}
policy: {depth: 4}
algo: {ent_coef: 0.01, final_learning_rate: 0.0}
