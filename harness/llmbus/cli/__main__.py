"""`python -m llmbus.cli` is `llmbus`, wherever its script was installed."""

import sys

from llmbus.cli import main

sys.exit(main())
