"""`solve`, `best_teacher` and `rsa`: arrays, tensors or DataFrames in, checked, and results of the same kind out."""
