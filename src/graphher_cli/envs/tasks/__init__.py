"""The bundled tasks. Importing this registers them with Gymnasium and loads none of them."""

from gymnasium import register

register("graphher/BitFlip-v0", f"{__name__}.bit_flip:BitFlipEnv")
register("graphher/SpringNetwork-v0", f"{__name__}.spring_network:SpringNetworkEnv", max_episode_steps=30)
register("graphher/GraphRoute-v0", f"{__name__}.graph_route:GraphRouteEnv")
