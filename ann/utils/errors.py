"""Exceptions that a user can correct. The CLI prints them without a traceback."""

from typing import Any


class InputError(ValueError):
    """Invalid data, an invalid option or an unreadable model file.

    The message names the argument, file or column, the cause and the fix.
    """


class NoTargetError(InputError):
    """The target column or array cannot be determined."""


class FormulaError(InputError):
    """A custom activation or loss is invalid, or a model needs one that was not passed."""


class BlankImageError(InputError):
    """An image has no foreground pixels."""


class DivergedError(ValueError):
    """The training loss became NaN or infinite.

    Parameters
    ----------
    message : str
        The error message.
    model : Model, optional
        Stored as the attribute `model`.

    Attributes
    ----------
    model : Model or None
        The last model with a finite loss, or None if no epoch had finished.
    """

    def __init__(self, message: str, model: Any = None) -> None:
        super().__init__(message)
        self.model = model
