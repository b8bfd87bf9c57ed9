"""Where hypotheses come from: a mixture, or the rows of a table."""
