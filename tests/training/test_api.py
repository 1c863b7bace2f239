"""The signature and docstring of `ann.train` match the option definitions."""

import inspect
import re
from dataclasses import fields

import ann
from ann.config.settings import OPTION_PARSERS, Settings
from ann.readers.options import USER_OPTIONS

PARAMETERS = inspect.signature(ann.train).parameters
NON_OPTIONS = "x y test_data sample_weight groups image_shape on_epoch start resume mpi"
NON_OPTIONS += " random_state"


def test_signature_has_exactly_the_defined_options():
    assert sorted(PARAMETERS) == sorted([*NON_OPTIONS.split(), *OPTION_PARSERS, *USER_OPTIONS])


def test_parameters_are_typed_and_default_to_none():
    for parameter in PARAMETERS.values():
        assert parameter.annotation is not parameter.empty, parameter.name
        assert parameter.default is None, parameter.name


def test_docstring_lists_each_parameter_once():
    documented = re.findall(r"^(\w+) : ", ann.train.__doc__, re.MULTILINE)
    assert sorted(documented) == sorted([*PARAMETERS, "model"])


def test_docstring_has_help_text_and_default_of_settings():
    [epochs] = [entry for entry in fields(Settings) if entry.name == "epochs"]
    expected = f"{epochs.metadata['help'].capitalize()}. Base default: ``{epochs.default}``."
    assert f"epochs : int, optional\n    {expected}\n" in ann.train.__doc__
