# Truncated quantile critics: off-policy, continuous actions.
defaults: [sac, _self_]
name: tqc
component: {target: graphher_cli.algorithms.TQC}
top_quantiles_to_drop_per_net: 2
