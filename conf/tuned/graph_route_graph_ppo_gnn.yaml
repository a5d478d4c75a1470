# @package _global_
# Routing on graphs.
tuning: graph_route_graph_ppo_gnn
total_steps: 16_384
pass_mark: {success_rate: 0.9}
eval: {every: 8_192, episodes: 100}
policy: {depth: 3}
algo: {ent_coef: 0.01}
