# Chosen from the buffer and the env's actions.
name: auto
