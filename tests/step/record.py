"""Records a preset's steps: stock's, ours, and ours with each layer switched. It runs on the mocked NPU."""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.support.ascend import startup
from tests.support.ascend.environment import mocked_chip
from vllm_ascend_k3 import envs
from vllm_ascend_k3.bench import model
from vllm_ascend_k3.bench.step import records
from vllm_ascend_k3.bench.step.records import Kernel, Layer, Step
from vllm_ascend_k3.ops import policy
from vllm_ascend_k3.platforms.ascend import support
from vllm_ascend_k3.platforms.ascend.trial.plan import Deployment, plan_for
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.layers import layers_of
from vllm_ascend_k3.recipes.sizes import sizes_of

TRITON = "it runs on Triton, which the twin does not model"
parser = functools.cache(startup.serve_parser)


def in_a_fork(function):
    """A worker leaves process groups and vllm-ascend's settings behind."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            gc.freeze()
            writer.send((function(), ""))
        except BaseException:
            writer.send((None, traceback.format_exc()))
        finally:
            os._exit(0)
    writer.close()
    try:
        result, failure = reader.recv()
    finally:
        os.waitpid(child, 0)
    if failure:
        raise RuntimeError(failure)
    return result


def sizes_for(recipe, role):
    """By phase. The first size is the default one."""
    most = recipe.roles[role].options.max_num_seqs
    sizes = {"prefill": [8192, 2048], "decode": list(dict.fromkeys((min(16, most), 4, most)))}
    return sizes if role == "both" else {role: sizes[role]}


class Server:
    """One role of a preset. Use it in a fork, where it starts the device. Each recording forks again."""

    def __init__(self, preset, point, role, folder, overrides=(), **options):
        from tests.step import launches, memory, rank, triton_kernels, twin_times, vendor

        self.where, self.overrides = (preset, point, role), list(overrides)
        self.recipe = loading.read(preset).at(point, self.overrides)
        memory.folder = folder
        vendor.install()
        twin_times.install()
        triton_kernels.install()
        launches.WithoutArithmetic().__enter__()
        os.chdir(own := tempfile.mkdtemp(dir=folder))  # vllm-ascend writes a file there.
        self.rank = rank.Rank(preset, point, role, parser(), Path(own), overrides, **options)

    def record(self, layers, sizes, *, named=(), models_stock=True):
        """The launches by phase and size. A layer falls back where it cannot serve, unless it is `named`."""

        def steps():
            self.rank.load(layers, named)
            return {(phase, size): step(phase, size) for phase in sizes for size in sizes[phase]}

        def step(phase, size):
            counts, place = Counter(), self.rank.place

            def listener(launch):
                if launch.is_ours and not launch.model:
                    raise NotImplementedError(f"{launch.operator} is ours, and the twin does not run it")
                is_modelled = launch.model and (launch.is_ours or models_stock)
                work = launch.bytes, launch.operations, launch.sent
                time = round(launch.model(), 2) if is_modelled else None
                kernel = Kernel(place.group(launch.operator), launch.operator, launch.operands, *work, time)
                counts[kernel] += place.count

            if phase == "prefill":
                self.rank.prefill(size, listener)
            else:
                self.rank.decode(size, records.CONTEXT, listener)
            return counts

        return in_a_fork(steps)

    def outcomes(self, setting):
        """Of each layer, by the rules that a server applies."""
        preset, point, role = self.where
        changes = {"environment": {envs.LAYERS: setting}} if setting else {}
        recipe = loading.read(preset).at(point, [*self.overrides, changes])
        return layers_of(recipe, role, sizes_of(recipe))

    def steps(self):
        sizes = sizes_for(self.recipe, self.where[2])
        stock, ours = self.record((), sizes), self.record(support.DEFAULT_LAYERS, sizes)
        on = [name for name, outcome in self.outcomes("").items() if outcome.runs_ours]
        defaults = {phase: each[:1] for phase, each in sizes.items()}
        switched = {name: self._switched(name, name in on, defaults) for name in support.LAYERS}

        def layers(key):
            if key[1] not in defaults[key[0]]:
                return {}
            return {
                name: Layer(name in on, x if isinstance(x, str) else x[key]) for name, x in switched.items()
            }

        chip = mocked_chip()
        return [
            Step(*self.where, *key, chip, model.peaks(chip), stock[key], ours[key], layers(key))
            for key in stock
        ]

    def _switched(self, name, is_on, sizes):
        others = [layer for layer in support.DEFAULT_LAYERS if layer != name]
        if is_on:
            return self.record(others, sizes)
        if not (outcome := self.outcomes(",".join([*others, name]))[name]).runs_ours:
            return outcome.reason
        operators = plan_for([name], Deployment(sizes_of(self.recipe).text, 1))
        if not any("ascendc" in policy.backends_of(operator) for operator in operators):
            return TRITON
        try:
            return self.record([*others, name], sizes, named=(name,))
        except RuntimeError as error:
            _, refused, reason = str(error).rpartition("cannot serve, because ")
            if not refused:
                raise
            return reason.partition(". Take that out")[0]


def servers_of(preset):
    shipped = loading.read(preset)
    return [(preset, point, role) for point in shipped.points or [None] for role in shipped.at(point).roles]


def identity(server):
    """Operating points that differ only in the longest context, or in the other role, have the same steps."""
    preset, point, role = server
    recipe = loading.read(preset).at(point, [{"options": {"max_model_len": 1 << 16}}])
    return repr((recipe.chip, recipe.model, recipe.draft, recipe.connector, recipe.store, recipe.roles[role]))


def _steps_of(server, folder):
    return Server(*server, folder).steps()


def write(presets, folder):
    """Whether all were recorded."""
    servers = [server for preset in presets for server in servers_of(preset)]
    first = {identity(server): server for server in reversed(servers)}
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = {x: pool.apply_async(_steps_of, (first[x], folder)) for x in reversed(first)}
        return all([_write_preset(preset, results) for preset in presets])


def _write_preset(preset, results):
    """A failure costs only its own preset."""
    try:
        steps = [
            replace(step, preset=preset, point=server[1])
            for server in servers_of(preset)
            for step in results[identity(server)].get()
        ]
    except Exception:
        sys.stderr.write(f"Could not record {preset}:\n{traceback.format_exc()}")
        return False
    (records.FOLDER / f"{preset}.json").write_text(records.text_of(steps))
    sys.stderr.write(f"Recorded {len(steps)} steps of {preset}\n")
    return True


if __name__ == "__main__":
    startup.load_platform()
    startup.import_worker()
    importlib.import_module("tests.step.rank")
    parser()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not write(sys.argv[1:], Path(scratch)))
