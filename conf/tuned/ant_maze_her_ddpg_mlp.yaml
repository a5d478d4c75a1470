# @package _global_
# Starting values, which have not been tuned.
tuning: ant_maze_her_ddpg_mlp
total_steps: 1_000_000
n_envs: 4
eval: {every: 50_000, episodes: 10}
planning: {spacing: 0.8, patience: 80} # The walls are 4 thick, and an ant is slow to turn.
policy: {net_arch: [256, 256], actor_averaging: 0.01}
algo: {gamma: 0.98, n_steps: 3, gradient_steps: "${updates_per_step:0.3}", learning_starts: 5_000}
