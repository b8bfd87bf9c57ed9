"""Where hypotheses come from: a mixture, the rows of a table, a user's own loader, or a lexicon."""
