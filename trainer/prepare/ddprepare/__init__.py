"""Turns videos and captions into the latents and embeddings that ddtrain reads."""

__version__ = "0.4.1"


class Refusal(Exception):
    """Nothing can be prepared. The text tells the user why."""


class Unusable(Exception):
    """One clip must be left out. The text tells why, without its name."""
