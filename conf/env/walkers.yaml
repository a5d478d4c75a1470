# One policy for Hopper, Walker2d and HalfCheetah, each read as a graph of joints.
name: walkers
id: graphher/Walkers-v0
