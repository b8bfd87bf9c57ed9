"""`vcc sweep`: a grid of ordinary runs, and a report on them."""
