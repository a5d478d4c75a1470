# Bring the Shadow hand's fingertips to their targets.
name: hand_reach
id: HandReach-v3
