"""The errors that every layer shares."""


class TegulaError(Exception):
    """The base of every error that Tegula raises."""


class ArgumentError(TegulaError, ValueError):
    """An argument has the wrong shape or value."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type or dtype."""


class SettingError(TegulaError, ValueError):
    """An environment variable or a settings file holds something unusable."""


class CheckpointError(TegulaError, ValueError):
    """A model or weight file is missing, damaged or unsupported."""


class CaptureError(TegulaError):
    """Work that cannot be replayed was met while recording, or a graph was used at the wrong time."""


class TegulaWarning(UserWarning):
    """The category of every warning that Tegula gives."""
