import json
import sys
from pathlib import Path

from support.lifecycle.machine import run_sequences

print(json.dumps(run_sequences(Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3]))))
