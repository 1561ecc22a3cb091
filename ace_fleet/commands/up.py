"""`ace-fleet up`, whose flags become the options of one deployment."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import click

from ace_fleet.commands import options
from ace_fleet.commands.options import Count, Fraction
from ace_fleet.installation import install_engine_extra
from bus.catalog import DType, EngineOptions, Eviction, KVDType, Quantization
from workers.machine.devices import DeviceChoice
from workers.machine.engine_extra import missing_engine_modules

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_DEFAULTS = EngineOptions()


def _share(name: str, help: str) -> Callable[[options.Command], options.Command]:
    default = getattr(_DEFAULTS, f"{name}_share")
    return click.option(f"--{name}-share", default=default, type=Fraction(0, 0.9), help=help)


@click.command()
@options.address
@options.data_dir("Holds the database, the secret and the engines' disk tiers.")
@click.option(
    "--model",
    default=DEFAULT_MODEL,
    callback=options.text,
    metavar="ID_OR_FOLDER",
    help="A Hugging Face model, or a folder of safetensors.",
)
@click.option(
    "--alias", default="default", callback=options.text, help="The name that clients ask for."
)
@click.option("--no-engine", is_flag=True, help="Host no model: route to engines of your own.")
@click.option("--engines", default=1, type=Count(1, 64), help="How many to host.")
@click.option(
    "--prefill-engines",
    default=0,
    type=Count(min=0),
    help="How many of them read long prompts for the others.",
)
@click.option(
    "--kv-tokens",
    type=Count(64),
    show_default="from free memory",
    help="Each engine's KV cache on its device.",
)
@click.option(
    "--host-kv-tokens", default=0, type=Count(0), help="Each engine's tier in RAM. 0: none."
)
@click.option(
    "--disk-kv-tokens",
    default=0,
    type=Count(0),
    help="Each engine's tier in the data folder, which holds prompts' tokens. 0: none.",
)
@click.option("--eviction", default=_DEFAULTS.eviction, type=click.Choice(get_args(Eviction)))
@_share("pinned", "The part of the KV cache that pins may take.")
@_share("protected", "The part that recurring static prefixes may take.")
@click.option("--dtype", default="auto", type=click.Choice(get_args(DType)))
@click.option("--quantization", default="none", type=click.Choice(get_args(Quantization)))
@click.option(
    "--kv-dtype",
    default="auto",
    type=click.Choice(get_args(KVDType)),
    help="With fp8, the KV cache holds twice the tokens.",
)
@click.option(
    "--speculation/--no-speculation",
    default=_DEFAULTS.speculation,
    help="Draft tokens from the prompt and the cache.",
)
@options.device
@options.runtimes
def up(
    host: str,
    port: int,
    data_dir: Path,
    model: str,
    alias: str,
    no_engine: bool,
    engines: int,
    prefill_engines: int,
    device: DeviceChoice,
    runtimes: dict[str, Path],
    allow_extra_args: bool,
    **engine_options: Any,
) -> None:
    """Run the whole fleet on this machine."""
    from ace_fleet.launch.up import UpConfig, run_up

    if prefill_engines >= engines:
        raise click.UsageError("--prefill-engines must be below --engines: one must write replies.")
    if not no_engine and missing_engine_modules():
        raise click.ClickException(
            f"Hosting a model needs the `engine` extra: run `{install_engine_extra()}`, "
            "or pass --no-engine to route to engines of your own."
        )
    # Not a local path: a hub id, or the engine will report it.
    with suppress(OSError, RuntimeError):
        model = str(Path(model).expanduser().resolve(strict=True))
    os.environ["ACE_DEVICE"] = device
    os.environ["ACE_RUNTIMES"] = ",".join(f"{name}={path}" for name, path in runtimes.items())
    os.environ["ACE_ALLOW_EXTRA_ARGS"] = str(allow_extra_args)
    run_up(
        UpConfig(
            host=host,
            port=port,
            data_dir=data_dir,
            model=None if no_engine else model,
            alias=alias,
            engines=engines,
            prefill_engines=prefill_engines,
            options=EngineOptions(**engine_options),
        )
    )
