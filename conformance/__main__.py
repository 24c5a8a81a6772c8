"""Makes `python -m conformance` the same as `tcpreduce-conformance`."""

import sys

from conformance.cli import main

sys.exit(main())
