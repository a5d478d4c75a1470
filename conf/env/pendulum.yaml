# Swing a pendulum up.
name: pendulum
id: Pendulum-v1
