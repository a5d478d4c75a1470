"""Making and vectorising envs, the goal contract and the bundled tasks. Workers import this: keep it light."""
