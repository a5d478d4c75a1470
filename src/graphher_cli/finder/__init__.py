"""Finds a scene by trials in an env, and tests one that is declared. Training sees only the result."""
