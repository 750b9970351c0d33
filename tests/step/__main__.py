"""Records the steps of `bench step` anew, and rewrites its page: `python -m tests.step [PRESET...]`."""

import subprocess
import sys

from tests.step import page
from tests.support.ascend import environment
from vllm_ascend_k3 import envs
from vllm_ascend_k3.bench.step import records
from vllm_ascend_k3.recipes import loading

presets = sys.argv[1:] or loading.shipped()
if not set(presets) <= set(loading.shipped()):
    sys.exit(f"{__doc__}\nThe presets are {', '.join(loading.shipped())}.")

# The mock has a home of its own, and the peers' kernels are in this user's cache.
settings = {envs.CACHE: str(envs.cache_folder()), "VLLM_LOGGING_LEVEL": "ERROR"}
recorders = [
    subprocess.Popen(
        [sys.executable, "-m", "tests.step.record", *own], env=environment.variables(chip, **settings)
    )
    for chip in environment.CHIPS
    if (own := [preset for preset in presets if loading.read(preset).at().chip == chip])
]
if any([recorder.wait() for recorder in recorders]):
    sys.exit("A recording has failed, so some records are still the old ones.")
for preset in set(records.presets()) - set(loading.shipped()):
    (records.FOLDER / f"{preset}.json").unlink()
page.rewrite()
