"""Run the benchmarks, each in a fresh process, and write each one's tables to a file."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common import CACHE_VARIABLE, parser

# Scores do not depend on what else is running, so these run side by side. Those that the README cites come first.
SCORING = [
    "transfer",
    "embedding",
    "integration",
    "markers",
    "depth_challenge",
    "picture",
    "saturation",
    "data",
    "denoising",
    "conditions",
    "condition_situations",
    "accuracy",
    "marker_situations",
    "pipeline",
    "dispersions",
    "spike_ins",
]
# These run one at a time, and want an idle machine.
TIMING = ["embedding_speed", "functions", "scale", "speed", "from_disk", "distributed_fit"]
GROUPS = {"scoring": SCORING, "timing": TIMING}
# What each extra adds to the scripts' arguments.
EXTRAS = {
    "scib": {"integration": ["--scib"]},
    "slow-peers": {"depth_challenge": ["--slow-peers"], "speed": ["--sctransform"]},
    "deseq2": {"conditions": ["--peer-seeds", "2"], "condition_situations": ["--deseq2"], "speed": ["--deseq2"]},
    "slow-scanpy": {"functions": ["--slow-peers"]},
    "ten-million": {"distributed_fit": ["--cells", "10000000"]},
    "scvi": {"embedding": ["--scvi"], "integration": ["--scvi"]},
}
SCORING_ENVIRONMENT = {
    # Each script has a core, which idle threads of another would spin on.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    # glibc keeps freed memory, which on a virtual machine is slow to get again. Timed scripts get no such help.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


def run_script(script, options):
    """Return whether the script succeeded."""
    command = [sys.executable, Path(__file__).with_name(f"{script}.py"), options.data]
    for extra in options.extras:
        command += EXTRAS[extra].get(script, [])
    if script == "embedding_speed" and options.baseline:
        command += ["--baseline", options.baseline]
    if script == "picture":
        command += ["--out", options.out / "umaps.png"]
    environment = dict(os.environ)
    if script in SCORING:
        environment |= SCORING_ENVIRONMENT
    if options.cache:
        environment[CACHE_VARIABLE] = str(options.cache)
    path = options.out / f"{script}.md"
    start = time.perf_counter()
    with path.open("w") as output:
        result = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    succeeded = result.returncode == 0
    print(f"{path}: {'done' if succeeded else 'FAILED'} after {time.perf_counter() - start:.0f} s", flush=True)
    return succeeded


def main():
    arguments = parser(__doc__)
    arguments.add_argument("out", type=Path, help="a folder for the results")
    choices = [*GROUPS, *SCORING, *TIMING]
    arguments.add_argument("--only", nargs="+", default=list(GROUPS), choices=choices, help="groups or scripts")
    arguments.add_argument("--extras", nargs="+", default=[], choices=EXTRAS, help="slow additions")
    arguments.add_argument("--cache", type=Path, help="a folder in which to keep the peers' results")
    arguments.add_argument("--baseline", type=Path, help="the `src` folder of another release, to time beside this")
    arguments.add_argument("--jobs", type=int, default=2, help="scoring scripts at once")
    options = arguments.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    succeeded = []
    for group, scripts in GROUPS.items():
        chosen = [script for script in scripts if group in options.only or script in options.only]
        with ThreadPoolExecutor(options.jobs if group == "scoring" else 1) as pool:
            succeeded += pool.map(partial(run_script, options=options), chosen)
    if not all(succeeded):
        sys.exit("Some scripts failed: their files end with the reason.")


if __name__ == "__main__":
    main()
