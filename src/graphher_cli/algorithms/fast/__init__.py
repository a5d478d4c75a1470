"""Makes off-policy updates fast on the CPU, by replaying a trace of their losses on compiled kernels."""
