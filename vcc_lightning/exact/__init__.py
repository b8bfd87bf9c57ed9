"""Exact answers, in torch and without networks.

`api` has the public functions. `conversion` and `problem` turn their arguments into a float64 batch, `alternation` and
`best_response` reduce it to the problem in `scaling`, and `sinkhorn` solves that. `em` does the same for Gaussians.
"""
