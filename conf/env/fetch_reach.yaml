# Move the Fetch arm's gripper to a point.
name: fetch_reach
id: FetchReach-v4
entity_graph: # for policy=gnn
  goal: gripper
  entities:
    gripper: {position: [0, 1, 2], features: [3, 4, 5, 6, 7, 8, 9]}
