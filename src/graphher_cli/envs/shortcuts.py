import gymnasium


def take_shortcuts(env: gymnasium.Env) -> gymnasium.Env:
    return env
