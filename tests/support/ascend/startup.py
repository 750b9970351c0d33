"""The first steps of `vllm serve`: its plugins, its arguments and its configuration."""

import os

ARCHITECTURES = ("KimiLinearForCausalLM", "KimiK3ForCausalLM", "KimiK3MTPModel", "K3DSparkModel")


def load_plugins(ours_first=False):
    """Returns the modules that K3's architectures then point to."""
    import vllm.plugins
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    vllm.plugins.plugins_loaded = True
    found = vllm.plugins.load_plugins_by_group("vllm.general_plugins")
    assert {"ascend_k3", "ascend_model"} <= found.keys()
    for name in sorted(found, key=lambda name: (name == "ascend_k3") != ours_first):
        found[name]()
    return {registry.ModelRegistry.models[name].module_name for name in ARCHITECTURES}


def load_platform():
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    current_platform.pre_register_and_update()

    from vllm_ascend import ops, utils  # noqa: F401

    utils.adapt_patch()
    utils.register_ascend_customop()
    return current_platform


def import_worker():
    import vllm.v1.engine.llm_engine  # noqa: F401
    import vllm_ascend.worker.worker  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    import vllm_ascend_k3.platforms.ascend.models  # noqa: F401
    from tests.support.ascend.npu import libraries
    from vllm_ascend_k3.platforms import vllm_patches

    # The ranks share this machine's cores, and are killed when a test ends.
    vllm_patches.sleep_between_polls()
    vllm_patches.unlink_queues_once_connected()
    libraries.schemas()
    current_platform.register_triton_kernel_overrides()
    registry._run_in_subprocess = lambda function: function()


def serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    ServeSubcommand().subparser_init((top := FlexibleArgumentParser()).add_subparsers(dest="subparser"))
    return top


def config_of(process, parser):
    """What `vllm serve` does before it starts anything."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext

    os.environ.update(process.environment)
    args = parser.parse_args(process.command[1:])
    args.model = args.model_tag
    ServeSubcommand().validate(args)
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER, args.headless
    )
