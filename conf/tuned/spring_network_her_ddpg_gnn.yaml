# @package _global_
# Spring networks: one round of messages is all that their physics needs.
tuning: spring_network_her_ddpg_gnn
total_steps: 5_000
pass_mark: {success_rate: 0.95}
eval: {every: 2_500, episodes: 100}
policy: {depth: 1, actor_averaging: 0.02}
algo: {gamma: 0.9, train_freq: 30, gradient_steps: 30, learning_starts: 300}
