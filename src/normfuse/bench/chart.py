"""`bench chart`: draws the speed-ups in files that `bench model --json` wrote."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normfuse.bench import variants
from normfuse.bench.errors import BenchError
from normfuse.bench.report import FORMAT

_PEERS = {
    "normfuse": ("normfuse.fuse", ["#1f6feb", "#8ab8ff"]),
    "compile": ("torch.compile", ["#9aa4af", "#4d5560", "#d4a72c", "#bf6a02", "#a475f9", "#4ac26b", "#e85aad"]),
}
"""Each peer's name in the legend, and a colour for each of its variants."""


def _read(path: Path) -> tuple[str, str, dict[str, float], dict[str, str]]:
    """A result's label, its device, and its peers' speed-ups and variants."""
    try:
        result = json.loads(path.read_text())
        if result["format"] > FORMAT:
            raise BenchError(f"{path} has format {result['format']}, and needs a later normfuse")
        label = f"{result['model'].rpartition(':')[2].removesuffix('.py')}, batch {result['input_shapes'][0][0]}"
        speedups = {name: float(peer["speedup"]) for name, peer in result["peers"].items() if name in _PEERS}
        device = result["environment"]["device"]
        if not (isinstance(device, str) and speedups and all(0 < value < math.inf for value in speedups.values())):
            raise ValueError
        return label, device, speedups, {name: str(variants.stored(result, name)) for name in ("eager", *speedups)}
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise BenchError(f"{path} is not the JSON of bench model") from None


def draw(paths: Sequence[Path], output: Path) -> None:
    labels, devices, speedups, ways = zip(*map(_read, paths), strict=True)
    plot(labels, devices, speedups, ways, output)


def plot(
    labels: Sequence[str], devices: Sequence[str], speedups: Sequence[Any], ways: Sequence[Any], output: Path
) -> None:
    """The arguments are the columns of what `_read` returns."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise BenchError("matplotlib is not installed: pip install matplotlib") from None
    figure = Figure(figsize=(7.5, 1.1 + 0.3 * len(labels)), layout="constrained")
    axes: Any = figure.subplots()
    for name, (peer, colours) in _PEERS.items():
        distinct = dict.fromkeys(way[name] for way in ways if name in way)
        for variant, colour in zip(distinct, itertools.cycle(colours)):
            rows = [row for row, way in enumerate(ways) if way.get(name) == variant]
            places = [row + (0 if len(speedups[row]) == 1 else -0.2 if name == "normfuse" else 0.2) for row in rows]
            bars = axes.barh(
                places, [speedups[row][name] for row in rows], 0.4, color=colour, label=f"{peer}: {variant}"
            )
            axes.bar_label(bars, fmt="%.2f", padding=2, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.6))
    layouts = {way["eager"] for way in ways}
    eager = layouts.pop() if len(layouts) == 1 else "in fuse's layout"
    axes.set_xlabel(f"Speed of a step against eager PyTorch ({eager}), on {' and '.join(sorted(set(devices)))}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2, fontsize=9)
    # With these, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "normfuse", "svg.fonttype": "none"}):
        try:
            figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)
        except (OSError, ValueError) as error:
            raise BenchError(f"cannot write {output}: {error}") from None
