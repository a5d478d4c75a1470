# Push a T-shaped block onto its outline, from states (needs the extra `pusht`).
name: pusht
id: gym_pusht:gym_pusht/PushT-v0
goal: {achieved: [2, 3, 4], desired: {info: goal_pose}, angles: [2]}
