"""Users' files in, labelled arrays out, and back."""
