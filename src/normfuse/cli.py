"""The `normfuse` command."""

import argparse
import dataclasses
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

import normfuse
from normfuse.bench import chart, loading, models, operators, report, selfcheck
from normfuse.bench.cases import CASES
from normfuse.bench.errors import BenchError, users_code
from normfuse.bench.variants import AS_WRITTEN, CHANNELS_LAST
from normfuse.ops.shared.registered import dtype_name
from normfuse.runtime import backend, profiles

_DTYPES = ("bfloat16", "float16", "float32")
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_NAME_HELP = (
    "torchvision:NAME (classification, detection, segmentation or video), timm:NAME, PACKAGE.MODULE:CLASS, "
    "FILE.py:CLASS, or FILE.py for its Model. CLASS may be a function that returns a model. A file may define "
    "get_init_inputs() for the class's arguments, and get_inputs() in the place of images"
)
_MODEL_HELP = (
    "Times eager PyTorch and fuse on the model as written, beside torch.compile at its best: with the model and its "
    "inputs converted to channels-last, and with CUDA graphs."
)
_NO_GPU = "There is no GPU here, so the times say nothing of the kernels' speed."
_SIZE_HELP = "the images' height and width (224; for detection, segmentation and video, the model's usual size)"


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _tensor(text: str) -> tuple[tuple[int, ...], torch.dtype]:
    sizes, _, name = text.partition(":")
    if not isinstance(dtype := getattr(torch, name or "float32", None), torch.dtype):
        raise argparse.ArgumentTypeError(f"{name!r} is not a dtype of PyTorch's")
    return tuple(map(_positive, re.split("[x,]", sizes))), dtype


def _add_model_options(command: argparse.ArgumentParser, whom: str = "") -> None:
    """The commands that take a model have the same options and defaults."""
    batches = "256 on a GPU, else 4; for detection, segmentation and video 8, else 2"
    command.add_argument("name", metavar="NAME", help=_NAME_HELP)
    command.add_argument("--batch", type=_positive, help=f"the number of images ({batches})")
    command.add_argument("--size", type=_positive, help=_SIZE_HELP)
    command.add_argument(
        "--input", action="append", default=[], type=_tensor, metavar="SHAPE[:DTYPE]",
        help="a random argument in the place of images, such as 8x1x16000 or 8x128:int64; give it once for each",
    )  # fmt: skip
    command.add_argument(
        "--arg", action="append", default=[], metavar="[NAME=]VALUE",
        help="an argument of the model's constructor, as a Python literal or as text; give it once for each",
    )  # fmt: skip
    command.add_argument("--dtype", choices=_DTYPES, help="the autocast dtype (bfloat16 on a GPU, else float32: none)")
    command.add_argument("--eval", action="store_true", help="inference: in evaluation mode, without gradients")
    layouts = command.add_mutually_exclusive_group()
    for flag, layout, text in (
        ("--channels-last", CHANNELS_LAST, "convert the model and its inputs to channels-last"),
        ("--contiguous", AS_WRITTEN, "keep the model as written"),
    ):
        layouts.add_argument(flag, dest="layout", action="store_const", const=layout, help=text + whom)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="normfuse", description="Fused GPU operators for PyTorch.")
    parser.add_argument("--version", action="version", version=f"normfuse {normfuse.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser("bench", help="time normfuse beside eager PyTorch and torch.compile")
    targets = bench.add_subparsers(required=True, metavar="TARGET")

    ops = targets.add_parser("ops", help="single operators")
    ops.add_argument("words", nargs="*", metavar="WORD", help="only cases whose name has all these words")
    ops.add_argument("--list", action="store_true", help="list the cases and stop")
    ops.add_argument("--jobs", type=_positive, help="processes that compile side by side")
    ops.set_defaults(run=_bench_ops)

    model = targets.add_parser("model", help="a model's training step", description=_MODEL_HELP)
    _add_model_options(model, ", for every peer")
    model.add_argument("--backend", action="store_true", help='also time torch.compile(backend="normfuse")')
    model.add_argument(
        "--mode", choices=_MODES, help="the torch.compile mode (reduce-overhead, or default if that fails)"
    )
    model.set_defaults(run=_bench_model)

    drawing = targets.add_parser("chart", help="draw results of bench model, or of the benchmark suite")
    drawing.add_argument("results", nargs="+", type=Path, metavar="JSON")
    drawing.add_argument("--output", type=Path, required=True, metavar="PATH", help="an SVG, PNG or PDF file")
    drawing.set_defaults(run=lambda options: chart.draw(options.results, options.output))
    for target in (ops, model):
        target.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
        target.add_argument("--json", type=Path, metavar="PATH", help="also write the results, device and versions")

    for name, run, text in (
        ("explain", _explain, "say what fuse does with a model"),
        ("verify", _verify, "compare a fused model with eager, and exit with 1 if they differ"),
    ):
        _add_model_options(command := commands.add_parser(name, help=text))
        command.set_defaults(run=run)

    check = commands.add_parser("check", help="test every operator against float64 on this device")
    check.add_argument("--device", help="a PyTorch device (the accelerator, if there is one)")
    check.set_defaults(run=_check)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _check_environment()
        path = getattr(options, "json", None)
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise BenchError(f"cannot write {path}")
        return options.run(options) or 0
    except (BenchError, profiles.Unsupported, torch.OutOfMemoryError) as error:
        print(f"normfuse: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _check_environment() -> None:
    try:
        backend.backend(), profiles.requested_profile(), profiles.requested_stand_in()
        backend.replays(), backend.lists()
        if os.environ.get("NORMFUSE_SKIP_PASSES"):  # The passes take a second to import.
            from normfuse.graph.passes import pipeline

            backend.skipped_passes(pipeline.OPTIONAL)
    except ValueError as error:
        raise BenchError(error) from None


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def _show(result: dict[str, Any], parts: list[Any], device: str, path: Path | None) -> None:
    result = {"environment": report.environment(device), **result}
    console = Console(width=160, markup=False, highlight=False)
    for part in (report.describe(result["environment"]), *parts):
        console.print(part)
    if path:
        report.write_json(path, result)


def _bench_ops(options: argparse.Namespace) -> None:
    cases = [case for case in CASES if all(word in case.name for word in options.words)]
    if not cases:
        raise BenchError(f"no case has {' and '.join(options.words)} in its name; --list shows them")
    if options.list:
        print("\n".join(case.name for case in cases))
        return
    if not torch.cuda.is_available():
        raise BenchError("bench ops times CUDA graphs, and this machine has no CUDA GPU")
    if reason := backend.why_not(torch.device("cuda", torch.cuda.current_device())):
        raise BenchError(f"no kernel would run: {reason}")
    result = operators.run(cases, not options.no_compile, options.jobs or operators.default_jobs(), _progress)
    _show(result, report.operator_tables(result), "cuda", options.json)


def _load(options: argparse.Namespace) -> tuple[loading.Workload, models.Settings]:
    device = _default_device()
    device = device if profiles.native_profile(device) else "cpu"
    if options.input and (options.batch or options.size):
        raise BenchError("--batch and --size do not apply where --input sets the shapes")
    workload = loading.load(options.name, loading.Request(options.size, not options.eval, options.arg, options.input))
    if options.batch and not workload.batched:
        raise BenchError("--batch does not apply to a file whose get_inputs sets the shapes")
    workload.place(device, options.layout == CHANNELS_LAST)
    dtype = getattr(torch, options.dtype or ("float32" if device == "cpu" else "bfloat16"))
    on_a_gpu, on_a_cpu = (8, 2) if workload.task else (256, 4)
    batch = options.batch or (on_a_cpu if device == "cpu" else on_a_gpu)
    return workload, models.Settings(batch, dtype, device, (), None, not options.eval, options.layout)


def _bench_model(options: argparse.Namespace) -> None:
    if not torch.accelerator.is_available():
        _progress(_NO_GPU)
    workload, settings = _load(options)
    peers, device = ("compile",) * (not options.no_compile) + ("backend",) * options.backend, settings.device
    result = models.run(workload, dataclasses.replace(settings, peers=peers, mode=options.mode), _progress)
    parts = report.model_tables(result)
    if result["checked"] != result["model"]:
        parts.append("The errors are the backbone's, because rounding changes which boxes a detector picks.")
    if device == "cpu":
        parts.append(_NO_GPU)
    elif reason := backend.why_not(torch.device(device, torch.accelerator.current_device_index())):
        parts.append(f"No kernel ran: {reason}.")
    _show(result, parts, device, options.json)


def _title(workload: loading.Workload, settings: models.Settings) -> str:
    inputs = [value for value in workload.inputs(settings.batch) if isinstance(value, torch.Tensor)]
    words = ["x".join(map(str, value.shape)) for value in inputs] + [dtype_name(settings.dtype)]
    kind = "Training" if settings.training else "Inference"
    return f"{kind} of {workload.name} on {', '.join(words)}, {settings.layout or AS_WRITTEN}:\n"


def _explain(options: argparse.Namespace) -> None:
    workload, settings = _load(options)
    model, inputs, dtype = workload.model, workload.inputs(settings.batch), settings.dtype
    with torch.autocast(settings.device, dtype, enabled=dtype.itemsize == 2), torch.set_grad_enabled(settings.training):
        with users_code(workload.without_normfuse):
            model.train(settings.training)(*inputs)
        explained = normfuse.explain(model, *inputs)
    print(_title(workload, settings), explained, sep="\n")


def _verify(options: argparse.Namespace) -> int:
    workload, settings = _load(options)
    verdict = models.verified(workload, settings)
    print(_title(workload, settings), verdict, sep="\n")
    return int(not verdict.ok)


def _check(options: argparse.Namespace) -> int:
    try:
        probe = torch.zeros(1, device=options.device or _default_device())
        probe.cpu()  # A device such as meta holds no values.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BenchError(f"--device {options.device}: {error}") from None
    device = probe.device
    print(report.describe(report.environment(str(device))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        chosen = backend.backend()
        reason = backend.why_not(device)
        print(f"backend {chosen}: " + (f"PyTorch, because {reason}" if reason else "the kernels"))
        with selfcheck.kernels_where_possible(device) as profile:
            print(f"checking the kernels under the {profile} profile" if profile else "checking PyTorch's route")
            failures, launched = 0, False
            for outcome in selfcheck.outcomes(str(device)):
                failures += not outcome.passed
                launched |= outcome.ran == "kernels"
                verdict = "ok" if outcome.passed else "FAILED"
                print(f"{verdict:7}{outcome.name:43}{outcome.ran:9}{outcome.detail}", flush=True)
        reason = None if profile else backend.why_not(device)
    if failures or launched:
        print(f"{failures} failed" if failures else "all passed")
    else:
        print(f"no kernel ran, so only PyTorch's route was checked, and passed: {reason or 'every case was declined'}")
    return int(failures > 0)
