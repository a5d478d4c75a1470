# Balance a pole on a cart.
name: cartpole
id: CartPole-v1
