"""Teachers and learners: conditional distributions."""

# A config may give a class by its bare name, which the parser finds only among the classes that are imported.
from vcc_lightning.agents import additive, convolutional, mixture, recurrent  # noqa: F401
