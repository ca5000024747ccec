"""This package runs a deployment, on a host and on a board.

Every deployment holds a copy of this package, which its run.py loads under another name. So the package runs on
Python 3.9 and NumPy 1.21, imports its own modules relatively, and imports nothing else of vaikit. run.py offers every
public name that is imported here.
"""

from .board import Vart
from .command import main
from .cpu import NUMPY_OPERATORS
from .data.arrays import read_arrays, write_arrays
from .data.images import IMAGE_SUFFIXES, PREPROCESSING, load_image
from .data.inputs import range_warning
from .dpu import Dpu
from .errors import DataError, DeploymentError, VaikitError
from .int8 import Fixed, dequantize, quantize
from .listing import describe_outputs
from .manifest import FORMAT, MANIFEST, SELFTEST, Arrays, Json, read_manifest, selftest_key
from .messages import DeploymentWarning, RangeWarning, printable
from .runner import Runner, load, open_deployment

# Programs on boards know the errors by these names.
RunError, InputError = VaikitError, DataError
