"""`bench chart`: draws the speed-ups in files that `bench model --json` or the benchmark suite wrote."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normfuse.bench import report, variants
from normfuse.bench.errors import BenchError

_PEERS = {
    "normfuse": ("normfuse.fuse", ["#1f6feb", "#8ab8ff"]),
    "compile": ("torch.compile", ["#9aa4af", "#4d5560", "#d4a72c", "#bf6a02", "#a475f9", "#4ac26b", "#e85aad"]),
}
"""Each peer's name in the legend, and a colour for each of its variants."""


Bar = tuple[str, str, dict[str, float], dict[str, str]]
"""A label, a device, and the peers' speed-ups and variants."""


def bars(result: dict[str, Any]) -> list[Bar]:
    device = result["environment"]["device"]
    if "rows" in result:
        return [suite_bar(row["model"], device, row) for row in result["rows"] if "ms" in row.get("eager", {})]
    label = f"{result['model'].rpartition(':')[2].removesuffix('.py')}, batch {result['input_shapes'][0][0]}"
    speedups = {name: float(peer["speedup"]) for name, peer in result["peers"].items() if name in _PEERS}
    return [(label, device, speedups, {name: str(variants.stored(result, name)) for name in ("eager", *speedups)})]


def suite_bar(label: str, device: str, row: dict[str, Any]) -> Bar:
    peers = {"normfuse": "fuse", "compile": "compile"}
    speedups = {name: report.speedup(row, peer) for name, peer in peers.items() if "ms" in row.get(peer, {})}
    ways = {name: "channels-last, at its best" if name == "compile" else "as written" for name in ("eager", *speedups)}
    return label, device, speedups, ways


def _read(path: Path) -> list[Bar]:
    try:
        found = bars(report.read_json(path))
        is_sound = (isinstance(device, str) and speedups for _, device, speedups, _ in found)
        if not (found and all(is_sound) and all(0 < value < math.inf for bar in found for value in bar[2].values())):
            raise ValueError
        return found
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise BenchError(f"{path} is not the JSON of bench model, nor of the benchmark suite") from None


def draw(paths: Sequence[Path], output: Path) -> None:
    plot([bar for path in paths for bar in _read(path)], output)


def _as_text(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")


def plot(found: Sequence[Bar], output: Path) -> None:
    labels, devices, speedups, ways = zip(*found, strict=True)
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
                places, [speedups[row][name] for row in rows], 0.4, color=colour, label=_as_text(f"{peer}: {variant}")
            )
            axes.bar_label(bars, fmt="%.2f", padding=2, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(labels)), yticklabels=list(map(_as_text, labels)), ylim=(len(labels) - 0.5, -0.6))
    layouts = {way["eager"] for way in ways}
    eager = layouts.pop() if len(layouts) == 1 else "in fuse's layout"
    where = " and ".join(sorted(set(devices)))
    axes.set_xlabel(_as_text(f"Speed of a step against eager PyTorch ({eager}), on {where}"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2, fontsize=9)
    # With these, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "normfuse", "svg.fonttype": "none"}):
        try:
            figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)
        except (OSError, ValueError) as error:
            raise BenchError(f"cannot write {output}: {error}") from None
