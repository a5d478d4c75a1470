# @package _global_
# DDPG on a scene whose task is the env's own, under `env.goal`. That task gets about half of each batch.
defaults: [ddpg_mlp, _self_]
tuning: scene/flag_ddpg_mlp
algo: {policy_delay: 1, random_action_share: 0.03, imitation: 4.0}
buffer: {n_sampled_goal: 1, success_priority: 3.0, relay: {share: 0.1}}
