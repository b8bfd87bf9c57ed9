"""Channels: one class for each kind of datum, which joins the two agents and computes the objective's terms."""
