"""`vcc crossplay`: how well pairs that were trained apart understand each other."""
