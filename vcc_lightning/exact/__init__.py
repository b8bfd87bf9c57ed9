"""Exact answers, in torch and without networks.

`api` and `teaching` have the public functions. `conversion`, `contexts` and `problem` turn their arguments into a
float64 batch. `alternation`, `speech_acts` and `best_response` reduce it to the problem in `scaling`, and `sinkhorn`
solves that problem.
"""
