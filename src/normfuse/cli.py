"""The `normfuse` command."""

import argparse
import os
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
from normfuse.runtime import backend, profiles

_DTYPES = ("bfloat16", "float16", "float32")
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_NAME_HELP = (
    "torchvision:NAME (classification, detection, segmentation or video), timm:NAME, FILE.py:CLASS, or FILE.py for its "
    "Model. A file may define get_init_inputs() for the class's arguments, and get_inputs() in the place of images"
)
_MODEL_HELP = (
    "Times eager PyTorch and fuse on the model as written, beside torch.compile at its best: with the model and its "
    "inputs converted to channels-last, and with CUDA graphs."
)
_SIZE_HELP = "the images' height and width (224; for detection, segmentation and video, the model's usual size)"


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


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
    layouts = model.add_mutually_exclusive_group()
    for flag, layout, effect in (("--channels-last", CHANNELS_LAST, "every"), ("--contiguous", AS_WRITTEN, "no")):
        text = f"convert the model and its inputs to channels-last for {effect} peer"
        layouts.add_argument(flag, dest="layout", action="store_const", const=layout, help=text)
    model.add_argument("--dtype", choices=_DTYPES, help="the autocast dtype (bfloat16 on a GPU)")
    model.add_argument("--eval", action="store_true", help="time inference instead")
    model.add_argument("--backend", action="store_true", help='also time torch.compile(backend="normfuse")')
    model.add_argument(
        "--mode", choices=_MODES, help="the torch.compile mode (reduce-overhead, or default if that fails)"
    )
    model.set_defaults(run=_bench_model)

    drawing = targets.add_parser("chart", help="draw results of bench model")
    drawing.add_argument("results", nargs="+", type=Path, metavar="JSON")
    drawing.add_argument("--output", type=Path, required=True, metavar="PATH", help="an SVG, PNG or PDF file")
    drawing.set_defaults(run=lambda options: chart.draw(options.results, options.output))
    for target in (ops, model):
        target.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
        target.add_argument("--json", type=Path, metavar="PATH", help="also write the results, device and versions")

    explain = commands.add_parser("explain", help="what fuse does with each norm of a model")
    explain.add_argument("--eval", action="store_true", help="for inference: in evaluation mode, without gradients")
    explain.add_argument(
        "--dtype", choices=_DTYPES, default="float32", help="the autocast dtype (float32: no autocast)"
    )
    explain.add_argument(
        "--contiguous", action="store_true", help="keep the model as written, and not in channels-last"
    )
    explain.set_defaults(run=_explain)
    batches = "256 on a GPU, else 4; for detection, segmentation and video 8, else 2"
    for command, default in ((model, batches), (explain, "2")):
        command.add_argument("name", metavar="NAME", help=_NAME_HELP)
        command.add_argument(
            "--batch", type=_positive, help=f"the batch size, unless get_inputs sets the shapes ({default})"
        )
        command.add_argument("--size", type=_positive, help=_SIZE_HELP)

    check = commands.add_parser("check", help="test every operator against float64 on this device")
    check.add_argument("--device", help="a PyTorch device (the accelerator, if there is one)")
    check.set_defaults(run=_check)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        try:
            backend.backend(), profiles.requested_profile(), backend.replays()
        except ValueError as error:
            raise BenchError(error) from None
        path = getattr(options, "json", None)
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise BenchError(f"cannot write {path}")
        return options.run(options) or 0
    except (BenchError, profiles.Unsupported, torch.OutOfMemoryError) as error:
        print(f"normfuse: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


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


def _load(options: argparse.Namespace, device: str, channels_last: bool) -> loading.Workload:
    workload = loading.load(options.name, options.size, not options.eval)
    if options.batch and not workload.batched:
        raise BenchError("--batch does not apply to a file whose get_inputs sets the shapes")
    workload.place(device, channels_last)
    return workload


def _bench_model(options: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workload = _load(options, device, options.layout == CHANNELS_LAST)
    dtype = getattr(torch, options.dtype or ("bfloat16" if device == "cuda" else "float32"))
    on_a_gpu, on_a_cpu = (8, 2) if workload.task else (256, 4)
    batch = options.batch or (on_a_gpu if device == "cuda" else on_a_cpu)
    peers = ("compile",) * (not options.no_compile) + ("backend",) * options.backend
    settings = models.Settings(batch, dtype, device, peers, options.mode, not options.eval, options.layout)
    result = models.run(workload, settings, _progress)
    parts = report.model_tables(result)
    if result["checked"] != result["model"]:
        parts.append("The errors are the backbone's, because rounding changes which boxes a detector picks.")
    if device == "cpu":
        parts.append("There is no CUDA GPU here, so these times say nothing of the kernels' speed.")
    elif reason := backend.why_not(torch.device(device, torch.cuda.current_device())):
        parts.append(f"No kernel ran: {reason}.")
    _show(result, parts, device, options.json)


def _explain(options: argparse.Namespace) -> None:
    device = _default_device()
    if profiles.native_profile(device) is None:  # On the CPU, `explain` says what a GPU would do.
        device = "cpu"
    workload, dtype = _load(options, device, not options.contiguous), getattr(torch, options.dtype)
    model, inputs = workload.model, workload.inputs(options.batch or 2)
    with torch.autocast(device, dtype, enabled=dtype.itemsize == 2), torch.set_grad_enabled(not options.eval):
        with users_code(workload.without_normfuse):
            model.train(not options.eval)
            model(*inputs)
        explained = normfuse.explain(model, *inputs)
    shapes = ["x".join(map(str, value.shape)) for value in inputs if isinstance(value, torch.Tensor)]
    setting = ", ".join([*shapes, options.dtype, "contiguous" if options.contiguous else "channels-last"])
    print(f"{'Inference' if options.eval else 'Training'} of {workload.name} on {setting}:\n{explained}")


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
