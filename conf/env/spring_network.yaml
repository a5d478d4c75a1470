# Bring spring-coupled points to their goals: a graph with a force and a goal per node.
name: spring_network
id: graphher/SpringNetwork-v0
kwargs:
  n_nodes: [3, 6]
