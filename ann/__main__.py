import sys

from ann.cli.main import main

sys.exit(main())
