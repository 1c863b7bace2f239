"""When this package was imported. A source file that is newer may differ from the running code."""

import time

LOAD_TIME = time.time()
