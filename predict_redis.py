#!/usr/bin/env python3
"""`llmbus serve` with the defaults of the University of Waikato's script of this name."""

import sys

from llmbus.cli import predict_redis

if __name__ == "__main__":
    sys.exit(predict_redis())
