"""The errors that a user can cause. They live in the lowest package so that all three share a base."""


class Error(Exception):
    """A mistake in the input. The message names the cause and, where it can, the remedy."""


class CheckpointError(Error):
    """A checkpoint that is absent, damaged or does not fit its model."""


class ConfigError(Error, ValueError):
    """A config, recipe, rule or argument that is invalid or unsupported."""


class InputError(Error, ValueError):
    """A prompt, a conversation or an array of tokens that a model cannot take."""
