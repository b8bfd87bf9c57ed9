"""Small helpers for files, seeds, devices, processes and the terminal. They know nothing of the model."""
