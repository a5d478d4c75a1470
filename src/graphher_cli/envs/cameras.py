from graphher_cli.envs.gl import mujoco_renderers as mujoco_renderers
