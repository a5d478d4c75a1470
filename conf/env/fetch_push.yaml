# Push a block to a point on the table.
name: fetch_push
id: FetchPush-v4
entity_graph: # for policy=gnn
  goal: object
  entities:
    gripper: {position: [0, 1, 2], features: [9, 10, 20, 21, 22, 23, 24]}
    object: {position: [3, 4, 5], features: [11, 12, 13, 14, 15, 16, 17, 18, 19]}
