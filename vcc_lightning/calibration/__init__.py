"""The parameters of Rational Speech Acts, estimated from people's choices."""
