"""Run several command lines in the same processes, which saves starting them again."""

import json
import sys

from researchkit.cli.main import main

for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
