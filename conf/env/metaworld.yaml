# Any of Meta-World's 50 tasks: env.kwargs.task=door-open (needs the extra `metaworld`).
name: metaworld
id: graphher/MetaWorld-v0
kwargs: {task: pick-place}
goal: {achieved: [4, 5, 6], desired: [36, 37, 38]}
