"""The peer libraries that can't be installed on the running Python version."""

import sys
from importlib.util import find_spec

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# noxfile.py has the matching environment markers. Any other missing peer is a failure.
PEERS_WITHOUT_WHEELS = (
    ("mlpack", "onnxruntime", "vowpalwabbit") if sys.version_info >= (3, 15) else ()
)
SKIP_REASONS = {
    name: f"{name} has no wheel for Python {PYTHON_VERSION}"
    for name in PEERS_WITHOUT_WHEELS
    if find_spec(name) is None
}
