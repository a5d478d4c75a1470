# Any Gymnasium env: env.id=my_module:MyEnv-v0 +env.kwargs.size=8
name: gym
