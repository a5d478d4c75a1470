# Move a cube to one of five goals with OGBench's UR5e arm (needs the extra `ogbench`).
name: ogbench_cube
id: ogbench:cube-single-v0
goal: {achieved: [19, 20, 21], desired: {info: goal, columns: [19, 20, 21]}}
