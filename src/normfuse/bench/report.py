"""Benchmark results as tables, and as JSON."""

import importlib
import json
import platform
import statistics
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table

import normfuse
from normfuse.bench import variants
from normfuse.bench.errors import BenchError

FORMAT = 1
"""The version of the JSON layout."""


def environment(device: str) -> dict[str, Any]:
    """The device and the versions that a result depends on."""
    name_of = getattr(getattr(torch, torch.device(device).type, None), "get_device_name", str)
    try:
        triton = importlib.import_module("triton").__version__
    except ImportError:
        triton = None
    return {
        "device": name_of(device),
        "normfuse": normfuse.__version__,
        "torch": str(torch.__version__),
        "triton": triton,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
    }


def describe(environment: dict[str, Any]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in environment.items() if value)


def write_json(path: Path, result: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.write_text(json.dumps({"format": FORMAT, **rounded}, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """A result of any release, in today's layout."""
    result = json.loads(path.read_bytes())
    if "rows" in result and "format" not in result:  # The zoo's, before it had a format.
        first: Any = next((row for row in result["rows"] if "gpu" in row), {})
        result |= {"format": 1, "environment": {"device": first.get("gpu", ""), "torch": first.get("torch")}}
    if result["format"] > FORMAT:
        raise BenchError(f"{path} has format {result['format']}, and needs a later normfuse")
    if "scripts" in result:  # The training scripts', before they had rows.
        result["rows"] = [_as_row(name, dict(script)) for name, script in result.pop("scripts").items()]
    return result


def _as_row(name: str, script: dict[str, Any]) -> dict[str, Any]:
    peers = {"eager": {"ms": script.pop("eager_ms")}} if "eager_ms" in script else {}
    if peers:
        peers["fuse"] = {"ms": script.pop("fused_ms"), "speedup": script.pop("speedup")}
    errors = {part: [error["fused"], error["noise"]] for part, error in script.pop("errors", {}).items()}
    return {"model": name, **peers, "errors": errors, **script}


def speedup(row: dict[str, Any], peer: str) -> float:
    """Against eager: the median of the rounds' ratios, where those are known."""
    return row[peer].get("speedup") or row["eager"]["ms"] / row[peer]["ms"]


def suite_tables(result: dict[str, Any]) -> list[Table | str]:
    table = _table("", "eager ms", "fuse ms", "compile ms", "vs eager", "eager GiB", "fuse GiB", "results")
    for row in result["rows"]:
        times = [row.get(peer, {}).get("ms") for peer in ("eager", "fuse", "compile")]
        memory = [row.get(peer, {}).get("reserved_gib") for peer in ("eager", "fuse")]
        numbers = [*times, all(times[:2]) and speedup(row, "fuse"), *memory]
        verdict = "FAILED" if "failed" in row else {True: "equal", False: "DIFFERENT", None: "-"}[row.get("equal")]
        table.add_row(f"{row['model']} {row.get('dtype', '')}", *(f"{n:.2f}" if n else "-" for n in numbers), verdict)
    return ["One step, and the most memory that the process reserved:", table]


def _table(*columns: str) -> Table:
    table = Table(box=box.MARKDOWN, highlight=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", no_wrap=True)
    return table


def _ratio(times: dict[str, float], peer: str) -> str:
    return f"{times[peer] / times['normfuse']:.2f}x" if peer in times else "-"


def operator_tables(result: dict[str, Any]) -> list[Table | str]:
    """Device times for every case, and wall times for the small ones."""
    titles = {"eager": "eager", "compile": "compile", "cudnn": "cuDNN", "liger": "Liger"}
    times = [row["device_us"] for row in result["cases"]]
    peers = [peer for peer in titles if peer == "compile" or any(peer in row for row in times)]
    device = _table("case", "µs", "of copy", *(f"vs {titles[p]}" for p in peers), "forward µs", "of copy", "vs compile")
    wall = _table("case", "wall µs", "eager", "compile", "vs eager")

    def share(nbytes: float, microseconds: float) -> str:
        return f"{nbytes / result['copy_bytes_per_second'] / microseconds * 1e6:.0%}"

    for row in result["cases"]:
        both, forward = row["device_us"], row["forward_us"]
        device.add_row(
            row["case"],
            *(f"{both['normfuse']:.0f}", share(row["floor_bytes"], both["normfuse"])),
            *(_ratio(both, peer) for peer in peers),
            *(f"{forward['normfuse']:.0f}", share(row["forward_floor_bytes"], forward["normfuse"])),
            _ratio(forward, "compile"),
        )
        if walls := row.get("wall_us"):
            cells = (f"{walls[peer]:.0f}" if peer in walls else "-" for peer in ("normfuse", "eager", "compile"))
            wall.add_row(row["case"], *cells, f"{row['wall_speedup']:.2f}x")
    means = (
        f"{statistics.geometric_mean(row[peer] / row['normfuse'] for row in times if peer in row):.2f}x {peer}"
        for peer in peers
        if any(peer in row for row in times)
    )
    summary = f"A copy moves {result['copy_bytes_per_second'] / 1e12:.2f} TB/s. Geometric means: {', '.join(means)}."
    return [
        "Device time of forward + backward, then of the forward alone:",
        device,
        summary,
        *([wall] * bool(wall.rows)),
    ]


def model_tables(result: dict[str, Any]) -> list[Table | str]:
    times = _table("", "layout", "compile mode", "step ms", "vs eager", "peak GiB", "reserved GiB", "first step s")
    for name, peer in result["peers"].items():
        sizes = (
            "-" if peer.get(key) is None else f"{peer[key] / 2**30:.2f}" for key in ("peak_bytes", "reserved_bytes")
        )
        layout, mode = variants.stored(result, name)
        speed = f"{peer['step_ms']:.2f}", f"{peer['speedup']:.2f}x"
        times.add_row(name, layout, mode or "-", *speed, *sizes, f"{peer['first_step_s']:.1f}")
    errors = _table(f"error against {result.get('errors_against', 'float64')}", "normfuse", "eager")
    for part, error in result["errors"].items():
        errors.add_row(part, f"{error['ours']:.1e}", f"{error['stock']:.1e}")
    shapes = ", ".join("x".join(map(str, shape)) for shape in result["input_shapes"])
    held = result.get("replay_bytes", 0) / 2**30
    replay = [f"normfuse replayed CUDA graphs, which keep {held:.2f} GiB between steps."] if held else []
    kind = "training step" if result.get("training", True) else "forward pass in eval mode"
    title = f"One {kind} of {result['model']} on {shapes}, {result['dtype']}:"
    return [title, times, *result.get("notes", ()), *replay, errors]
