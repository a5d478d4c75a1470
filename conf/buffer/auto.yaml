# Chosen from the env: her if it has goals.
name: auto
