"""Policies with an input pipeline. Our algorithms know them as MlpPolicy, MultiInputPolicy and GnnPolicy."""
