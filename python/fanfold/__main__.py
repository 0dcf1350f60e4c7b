"""`python -m fanfold`, which is also how torchrun starts the command line."""

import sys

from fanfold.cli import main

sys.exit(main())
