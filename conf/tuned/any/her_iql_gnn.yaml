# @package _global_
# Starting values for a dataset of any graph goal env.
defaults: [her_iql_mlp, _self_]
tuning: any/her_iql_gnn
algo: {batch_size: 64}
