# Strike a puck so that it stops at a point out of reach.
defaults: [fetch_push, _self_]
name: fetch_slide
id: FetchSlide-v4
action_repeat: 1 # A strike needs fine timing.
# The puck must stop at its goal, and guided play cannot fit a strike's speed to the distance.
scene: {mirrors: {x: null}, anywhere: false, frame: true, play: false} # The goals lie beyond the arm, along x.
