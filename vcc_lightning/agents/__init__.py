"""Teachers and learners: a context in, a torch distribution out."""
