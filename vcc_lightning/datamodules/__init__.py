"""Where hypotheses come from: a mixture, the rows of a table, or a lexicon."""
