"""Run every benchmark, each in a fresh process."""

import subprocess
import sys
from pathlib import Path

from common import parser

SCRIPTS = [
    "accuracy",
    "depth_challenge --slow-peers",
    "pipeline",
    "embedding",
    "integration --scib",
    "transfer",
    "denoising",
    "dispersions",
    "spike_ins",
    "embedding_speed",
    "markers",
    "marker_situations",
    "conditions",
    "saturation",
    "picture",
    "speed",
    "scale",
    "from_disk",
    "functions",
    "distributed_fit",
]

if __name__ == "__main__":
    folder = parser(__doc__).parse_args().data
    for script, *flags in map(str.split, SCRIPTS):
        print(f"\n===== {script} =====", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{script}.py"), folder, *flags], check=True)
