# Strike a puck so that it stops at a point out of reach.
defaults: [fetch_push, _self_]
name: fetch_slide
id: FetchSlide-v4
scene: {mirrors: {x: null}, anywhere: false, frame: true} # The goals lie beyond the arm, along x.
