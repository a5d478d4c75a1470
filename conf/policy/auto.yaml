# gnn for graph observations, else mlp.
name: auto
