# @package _global_
# Starting values for a dataset of any goal env. Goals from other episodes let the values join episodes up.
tuning: any/her_iql_mlp
buffer: {goal_selection_strategy: {future: 0.8, random: 0.2}}
policy: {actor_averaging: 0.01}
algo: {tau: 0.05, saturation_penalty: 0.001}
