# Walk to a target on a weighted graph, choosing the next node.
name: graph_route
id: graphher/GraphRoute-v0
kwargs:
  n_nodes: [8, 12]
