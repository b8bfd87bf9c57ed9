"""Best responses and their alternation, in torch and without networks."""
