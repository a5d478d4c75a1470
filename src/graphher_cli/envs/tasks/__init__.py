"""The bundled tasks. Importing this registers them with Gymnasium and loads none of them."""

from gymnasium import register

register("graphher/BitFlip-v0", f"{__name__}.bit_flip:BitFlipEnv")
register("graphher/SpringNetwork-v0", f"{__name__}.spring_network:SpringNetworkEnv", max_episode_steps=30)
register("graphher/GraphRoute-v0", f"{__name__}.graph_route:GraphRouteEnv")
register("graphher/Walkers-v0", f"{__name__}.walkers:WalkersEnv")
register("graphher/FetchRearrange-v0", f"{__name__}.fetch_cubes:FetchCubesEnv")
register("graphher/FetchStack-v0", f"{__name__}.fetch_cubes:FetchCubesEnv", kwargs={"tower": True})
register("graphher/MetaWorld-v0", f"{__name__}.meta_world:make", max_episode_steps=200)
register("graphher/PushL-v0", f"{__name__}.push_l:PushLEnv", max_episode_steps=300)
for _task in ("FetchReach", "FetchPush", "FetchPickAndPlace", "FetchSlide"):
    register(
        f"graphher/{_task}Graph-v0",
        f"{__name__}.fetch_graph:FetchGraphEnv",
        max_episode_steps=50,
        kwargs={"task": f"{_task}-v4"},
    )
