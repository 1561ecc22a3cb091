"""Checks a placement against the worker's own settings, and completes it from its model."""

from pathlib import Path

from msgspec import structs

from bus.catalog import Placement, ProgramOptions
from bus.model_facts import ModelFacts, ModelQuery
from bus.presence import CPU, EngineStatus
from bus.runtimes import MODEL_SOURCE, PARSER_NAME, build_name, build_title, model_options
from workers.machine.ports import bind_preferring
from workers.process.context import CannotStart, RunContext
from workers.runtimes.command import ServerArgs


def find_executable(run: RunContext) -> Path:
    placement = run.launch.placement
    name = build_name(placement.runtime, placement.program_options.build)
    if name not in run.worker.executables:
        raise CannotStart(
            f"Worker {placement.worker} may not run {build_title(name)}. "
            f"Start it with --runtime {name}=PATH."
        )
    return run.worker.executables[name]


async def server_args(run: RunContext) -> ServerArgs:
    launch, placement = run.launch, run.launch.placement
    model, options = _on_this_worker(placement.model, placement), _checked_options(placement)
    if len(launch.device.split(",")) < (options.gpus or 1):
        raise CannotStart(
            f"It needs {options.gpus} GPUs, and worker {placement.worker} has only "
            f"{launch.device}. Lower `gpus`, or give it another worker."
        )
    facts = await _read_facts(run, model, options)
    found = model_options(placement.runtime, facts, options.task)
    left_out = {name: value for name, value in found.items() if getattr(options, name) is None}
    return ServerArgs(
        model=model,
        options=structs.replace(options, **left_out),
        facts=facts,
        media_urls=placement.media_urls,
        host=launch.host,
        port=_free_port(launch.host, launch.port),
        on_cpu=launch.device == CPU,
        threads=launch.threads,
        api_key=run.worker.secret.program_key(placement.deployment),
    )


def _checked_options(placement: Placement) -> ProgramOptions:
    options = placement.program_options
    parsers = filter(None, (options.tool_parser, options.reasoning_parser))
    if not all(map(PARSER_NAME.fullmatch, parsers)):
        raise CannotStart("A parser is not a plain name. Edit the deployment.")
    adapters = options.lora_adapters.items()
    return structs.replace(
        options,
        draft_model=options.draft_model and _on_this_worker(options.draft_model, placement),
        lora_adapters={name: _on_this_worker(source, placement) for name, source in adapters},
    )


def _on_this_worker(source: str, placement: Placement) -> str:
    """A hub id as it is, and a path as an absolute one that exists."""
    if not MODEL_SOURCE.fullmatch(source):
        raise CannotStart("A model of it is not a plain name. Edit the deployment.")
    path = Path(source).expanduser()
    if path.is_absolute() and not path.exists():
        raise CannotStart(f"Worker {placement.worker} has no {path}. Give a path on that worker.")
    return str(path)


async def _read_facts(run: RunContext, model: str, options: ProgramOptions) -> ModelFacts:
    """A model that the worker cannot read is still tried: the program may have its own source."""
    run.report(EngineStatus(state="loading", detail=f"Reading the config of {model}"))
    query = ModelQuery.of(model, options, run.launch.placement.encrypted_env)
    report = await run.model_reader.read(query, run.worker.secret)
    facts = report.facts or ModelFacts()
    if options.host_kv_tokens and not facts.attention:
        cause = report.problem or "The model's config describes no KV cache."
        raise CannotStart(f"Its host tier cannot be sized. {cause}")
    if report.problem:
        run.log_tail.note(f"Its task and parsers are not chosen from its files. {report.problem}")
    return facts


def _free_port(host: str, preferred: int) -> int:
    with bind_preferring(host, preferred) as probe:
        return int(probe.getsockname()[1])
