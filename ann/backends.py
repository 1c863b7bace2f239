"""In a checkout, load the top-level `backends/` as `ann.backends`. Wheels ship it in place."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backends import *
else:
    _init = Path(__file__).resolve().parents[1] / "backends" / "__init__.py"
    _spec = spec_from_file_location(__name__, _init)
    sys.modules[__name__] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
