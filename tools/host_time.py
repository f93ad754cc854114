"""The CPU's time for one replayed call of a torchvision model. It needs no GPU: graphs and kernels are stubs.

python tools/host_time.py resnet50 [--train]
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "NORMFUSE_BACKEND": "triton"}
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import pytest
import replay_support
import torch
import torchvision

import normfuse
from normfuse.graph.capture.region import Region
from normfuse.runtime.launch import Launch

ROUNDS, CALLS = 50, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--train", action="store_true")
    options, patches, launches = parser.parse_args(), pytest.MonkeyPatch(), list[float]()
    patches.setattr(Launch, "__call__", lambda *_, **__: None)
    patches.setattr(replay_support.Tape, "replay", lambda tape: launches.append(time.perf_counter()))
    follow = replay_support.call.follow
    replay_support.turn_on(patches)
    patches.setattr(replay_support.call, "follow", follow)
    torch.set_num_threads(1)
    torch.set_grad_enabled(options.train)
    model = normfuse.fuse(torchvision.models.get_model(options.model, num_classes=8).train(options.train))
    x = torch.randn(2, 3, 32, 32)

    def forward() -> tuple[float, float]:
        launches.clear()
        start = time.perf_counter()
        out = model(x)
        end = time.perf_counter()
        if options.train:
            out.backward(torch.ones_like(out))
            model.zero_grad()
        return min(launches, default=end) - start, end - start

    for _ in range(12):
        forward()
    print(normfuse.status(model))
    # On a GPU a region remembers this answer. For the interpreter it asks at each call.
    patches.setattr(Region, "_why_no_kernels", lambda *_: None)
    rounds = [list(zip(*[forward() for _ in range(CALLS)], strict=True)) for _ in range(ROUNDS)]
    launch, whole = (1e6 * min(map(statistics.median, times)) for times in zip(*rounds, strict=True))
    print(f"torch {torch.__version__}: {launch:.0f} µs to the launch, and {whole:.0f} µs for forward")


if __name__ == "__main__":
    main()
