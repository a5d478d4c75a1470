"""From settings to a running algorithm: checks, evaluation, checkpoints."""
