"""Trained agents in; scores, exact references, cross-play, and their figures and wording out."""
