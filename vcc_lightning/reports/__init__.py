"""Results in, figures and words out."""
