"""Many runs and one report on them. `trials` runs them, and `reproduce`, `sweep` and `crossplay` are the commands."""
