import sys

from hintrl.cli import main

sys.exit(main())
