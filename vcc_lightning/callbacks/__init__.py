"""What a run checks, shows and writes."""
