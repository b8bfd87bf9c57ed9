"""Many runs, and one report on them."""
