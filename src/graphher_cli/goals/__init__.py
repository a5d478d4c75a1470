"""What a step is worth under any goal: the env's goal functions, the checks on them, and helper tasks."""
