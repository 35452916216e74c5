#!python
"""The self-contained wheel's `infer`. It starts the real one, which lies in the package beside its libraries."""

import os
import signal
import sys

# The package is not imported, since NumPy takes long to load.
command = next(filter(os.path.isfile, (os.path.join(folder, "cinfer", "infer") for folder in sys.path)))
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored_by_python, signal.SIG_DFL)
os.execv(command, sys.argv)
