"""One contender's one round: reads the job on stdin, and writes the figures to the file that it names."""

import asyncio
import importlib
import json
import sys
from pathlib import Path

job = json.load(sys.stdin)
figures = getattr(importlib.import_module(job["module"]), job["function"])(**job["arguments"])
if asyncio.iscoroutine(figures):
    figures = asyncio.run(figures)
Path(job["answer"]).write_text(json.dumps(figures))
