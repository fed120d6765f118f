"""`python -m shardlens`."""

import sys

from shardlens.cli import main

sys.exit(main())
