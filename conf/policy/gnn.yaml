# A graph network: layer is message, edge_sum, gatv2, gine, sage, deep_set, keyed or {_target_: ...}.
name: gnn
component: {alias: GnnPolicy, reads_graphs: true}
layer: message
depth: 2
width: 64
pooling: mean
context: null # Nodes also see their whole graph. null turns this on when the action is the choice of a node.
