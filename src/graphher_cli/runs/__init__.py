"""The run folder, which is the only database."""

FORMAT_VERSION = 1
