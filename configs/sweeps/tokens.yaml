description: >
  What more tokens buy: the error on held-out digits against the bits of a message, beside residual k-means.
base: tokeniser
grid:
  model.channel.length: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
figures: [{y: mean_squared_error, x: bits}]
