"""`cefl run`, which is also `launch.py`: runs the experiment that a config describes."""

import argparse
import copy
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cefl_jax import runtime
from cefl_jax.cli.arguments import Subparsers, add_command
from reid_core import log, table_output
from reid_core.errors import InputError, require
from reid_core.settings import apply_overrides, flatten_config, parse_overrides


def register_command(commands: Subparsers) -> None:
    parser = add_command(
        commands,
        "run",
        "run or resume the experiment that a config describes",
        "cefl run --config cefl_market --config.data.root=/data --config.train.epochs=30\n"
        "cefl run --config cefl_market --vary cefl.k=15,25 --vary cefl.scale=5,10 --seeds 3\n"
        "cefl run --config cefl_market --show",
        run_command,
    )
    parser.set_defaults(overrides=[])
    parser.add_argument(
        "--config", required=True, help="a config file, or the name of a bundled one"
    )
    parser.add_argument("--workdir", help="a directory or a bucket (default: runs/CONFIG)")
    parser.add_argument(
        "--show",
        action="store_true",
        help="print every setting with its value and meaning, and exit",
    )
    sweep = parser.add_argument_group("a sweep, by default in runs/CONFIG_sweep")
    sweep.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="SETTING=A,B",
        help="run with each of these values; if repeated, with each combination",
    )
    sweep.add_argument("--seeds", type=int, help="run with this many seeds, and report their mean")
    hosts = parser.add_argument_group("multi-host training")
    hosts.add_argument("--distributed", action="store_true", help="on a TPU pod or under Slurm")
    hosts.add_argument("--coordinator", default="", metavar="HOST:PORT", help="on other clusters")
    hosts.add_argument("--hosts", type=int, help="the number of hosts, with --coordinator")
    hosts.add_argument("--host", type=int, help="this host's index from 0, with --coordinator")


def run_command(options: argparse.Namespace) -> None:
    from cefl_jax import parallel
    from cefl_jax.experiments.config_help import describe_config
    from cefl_jax.experiments.configs import load_config
    from cefl_jax.experiments.launcher import run

    original_config = load_config(options.config)
    config = copy.deepcopy(original_config)
    apply_overrides(config, options.overrides)
    run_name = Path(options.config).stem
    if options.vary or options.seeds is not None:
        if config.task != "sweep":
            run_name += "_sweep"
        config = _make_sweep_config(config, options.vary, options.seeds)
    if options.show:
        print(describe_config(config))
        return
    _check_overrides(original_config, options.overrides, config)
    host_options = (options.coordinator or None, options.hosts, options.host)
    if host_options.count(None) not in (0, 3):
        raise InputError("--coordinator, --hosts and --host go together: give all three, or none.")
    if options.distributed or options.coordinator:
        parallel.initialize_distributed(options.coordinator, options.hosts, options.host)
    else:
        runtime.use_cores_as_devices(_iter_batch_sizes(config))
    workdir = options.workdir or Path("runs", run_name)
    if parallel.is_lead_host():
        _print_results(config.task, run(config, workdir))
        print(f"Report: {str(workdir).rstrip('/')}/report.html")
    else:
        log.show(logging.WARNING)
        run(config, workdir)


def _make_sweep_config(config: Any, vary_arguments: list[str], seed_count: int | None) -> Any:
    """If `config` is already a sweep, the arguments that are given replace its values."""
    from cefl_jax.experiments.configs import sweep_config

    sweep = config if config.task == "sweep" else sweep_config(config)
    if vary_arguments:
        names, _, texts = zip(
            *(argument.partition("=") for argument in vary_arguments), strict=True
        )
        values = [
            _parse_sweep_values(sweep.experiment, name, text)
            for name, text in zip(names, texts, strict=True)
        ]
        sweep = sweep_config(sweep.experiment, names, values, sweep.seeds)
    if seed_count is not None:
        sweep.seeds = seed_count
    return sweep


def _parse_sweep_values(config: Any, name: str, text: str) -> list[Any]:
    """Parses each comma-separated value in `text` as it would be after `--config.NAME=`."""
    from cefl_jax.experiments.sweep_grid import LOSS_ABLATION, resolve_setting_name, split_stage

    items = [item.strip() for item in text.split(",") if item.strip()]
    if split_stage(config, name)[1] == LOSS_ABLATION:
        return items
    require(items, f"--vary {name} needs values, as in --vary {name}=1,2.")
    dotted_name = resolve_setting_name(config, name)
    if dotted_name not in flatten_config(config):
        return items  # The sweep reports the unknown name.
    config_copy = copy.deepcopy(config)
    values = []
    for item in items:
        apply_overrides(config_copy, [f"--config.{dotted_name}={item}"])
        values.append(flatten_config(config_copy)[dotted_name])
    return values


def _iter_batch_sizes(config: Any) -> Iterator[int]:
    from cefl_jax.experiments.sweep_grid import expand_grid

    overrides = [point.overrides for point in expand_grid(config)] if config.task == "sweep" else []
    for settings in flatten_config(config), *overrides:
        for name, value in settings.items():
            if name.endswith("train.batch_size") and isinstance(value, int):
                yield value


def _check_overrides(original: Any, arguments: list[str], config: Any) -> None:
    """Rejects an argument that no run reads. `config` has `arguments` and `--vary` applied."""
    from cefl_jax.experiments.overrides import check_overrides_are_read
    from cefl_jax.experiments.sweep_grid import expand_grid

    overrides = parse_overrides(original, arguments)
    points = [point.overrides for point in expand_grid(config)] if config.task == "sweep" else [{}]
    if original.task == "sweep":
        points = [flatten_config(point, "experiment.") for point in points]
    check_overrides_are_read(original, overrides, points)


def _print_results(task: str, metrics: dict[str, Any]) -> None:
    import topo_gait
    from cefl_jax.experiments.experiment import format_scores_with_input_size
    from cefl_jax.reports.scores import transpose_if_wide

    if task == "gait":
        print(topo_gait.format_results(metrics))
    if task == "sweep":
        print(table_output.format_text_table(transpose_if_wide(metrics["table"])))
    if "method" in metrics:
        departure_count = len(metrics["departures"])
        print(f"Method  {metrics['method']} (departures from the paper: {departure_count})")
    if "final" in metrics:
        print(f"Before  {format_scores_with_input_size(metrics['initial'])}")
        print(f"After   {format_scores_with_input_size(metrics['final'])}")
        if metrics["initial"].get("size") != metrics["final"].get("size"):
            print("The input size changed, so part of that difference is not from training.")
    if metrics.get("planned_steps", 0) > metrics.get("steps", 0):
        print("The time ran out after {steps:,} of {planned_steps:,} steps.".format(**metrics))
