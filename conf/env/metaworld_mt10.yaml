# Meta-World's MT10: one policy for ten tasks (needs the extra `metaworld`).
defaults: [metaworld, _self_]
name: metaworld_mt10
tasks:
  reach: {task: reach}
  push: {task: push}
  pick-place: {task: pick-place}
  door-open: {task: door-open}
  drawer-open: {task: drawer-open}
  drawer-close: {task: drawer-close}
  button-press-topdown: {task: button-press-topdown}
  peg-insert-side: {task: peg-insert-side}
  window-open: {task: window-open}
  window-close: {task: window-close}
