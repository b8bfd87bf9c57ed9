"""Fits without networks, for warm starts and references: EM, k-means, latent classes and PCA."""
