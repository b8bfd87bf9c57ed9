"""One run: its settings, its LightningCLI, its folder and its checkpoints."""
