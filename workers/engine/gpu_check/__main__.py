"""Run the GPU check as `ace-fleet doctor --gpu` does, where ACE Fleet is not installed."""

import argparse
import sys
from pathlib import Path

from workers.engine.gpu_check.report import run_check
from workers.engine.gpu_check.rig import NoGpuError, find_rig

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m workers.engine.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default="ace-fleet-gpu-report.md")
    path = parser.parse_args().report
    try:
        sys.exit(not run_check(find_rig(), path))
    except (NoGpuError, OSError) as error:
        parser.error(str(error))
