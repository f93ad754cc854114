"""Times cuDNN's depthwise convolution against a few choices of tiles, in each direction, and checks their results.

`ops/routes/depthwise/tuning.py` comes from this. It ends within a minute, and says which shapes it had no time for.
"""

import time

START = time.time()

import math
import multiprocessing
import os

import torch

from normfuse.bench.timing import DeviceTimer
from normfuse.ops.routes.depthwise import tuning
from normfuse.ops.routes.depthwise.convolution import Convolution
from normfuse.ops.routes.depthwise.tuning import Shape, Tiles
from normfuse.runtime import backend, launch

DEVICE = torch.device("cuda", 0)
COMPILED_BY, DONE_BY = 40, 53
"""Seconds from the start."""
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# The batch, the channels, the image's side or (1, the signal's length), the filter, the stride and the dtype.
MOBILENET = [(32, 112, 3, 1), (96, 112, 3, 2), (144, 56, 3, 1), (144, 56, 3, 2), (192, 28, 3, 1), (192, 28, 3, 2),
             (384, 14, 3, 1), (576, 14, 3, 1), (576, 14, 3, 2), (960, 7, 3, 1)]  # fmt: skip
EFFICIENTNET = [(144, 56, 5, 2), (240, 28, 5, 1), (240, 28, 3, 2), (480, 14, 3, 1), (480, 14, 5, 1), (672, 14, 5, 1),
                (672, 14, 5, 2), (1152, 7, 5, 1), (1152, 7, 3, 1)]  # fmt: skip
CASES = [
    *((192, *layer, BF16) for layer in MOBILENET + EFFICIENTNET),
    *((128, 96 << stage, 56 >> stage, 7, 1, BF16) for stage in range(4)),
    (32, 384, 14, 3, 1, BF16), (8, 960, 7, 3, 1, BF16), (2, 96, 160, 3, 1, BF16), (8, 384, 14, 7, 1, BF16),
    (64, 144, 56, 3, 1, F32), (64, 144, 56, 3, 2, F32), (64, 384, 14, 7, 1, F32), (192, 144, 56, 3, 1, F16),
    (32, 256, (1, 2048), 7, 1, BF16), (128, 58, 28, 3, 1, BF16), (128, 57, 28, 3, 1, BF16),
]  # fmt: skip

# Beside the rules' own choice, by the filter's rows and the stride: the fields of `Tiles`.
FORWARD = {
    (1, 1): [(4, 4, 4, 2), (2, 8, 4, 1, 64)],
    (3, 1): [(4, 4, 3, 1, 64), (4, 4, 3, 4), (4, 2, 4, 4), (2, 4, 5), (2, 7, 4), (2, 7, 4, 4, 64), (4, 7, 2)],
    (3, 2): [(4, 2, 3, 1, 64), (4, 2, 3, 3), (4, 1, 4), (4, 1, 4, 3, 64), (2, 2, 5), (2, 4, 4, 1, 64)],
    (5, 1): [(2, 4, 3, 1, 64), (2, 4, 3, 3), (2, 7, 2), (2, 2, 4), (1, 7, 4)],
    (5, 2): [(2, 2, 3, 1, 64), (2, 2, 3, 3), (2, 4, 2), (1, 4, 4)],
    (7, 1): [(2, 4, 2), (2, 4, 2, 3), (1, 7, 3)],
}
BACKWARD = {
    (1, 1): [(2, 4, 4, 1, 64), (4, 4, 2, 2)],
    (3, 1): [(4, 2, 3, 1, 64), (4, 2, 3, 4), (4, 4, 2), (4, 4, 2, 4), (2, 4, 4), (2, 4, 4, 4, 64), (2, 7, 3)],
    (3, 2): [(4, 1, 3, 1, 64), (4, 1, 3, 4), (4, 2, 2), (4, 2, 2, 3, 64), (2, 2, 4), (2, 1, 5, 4, 64)],
    (5, 1): [(2, 4, 2, 1, 64), (2, 4, 2, 3), (1, 4, 3), (1, 7, 2)],
    (5, 2): [(2, 2, 2, 1, 64), (2, 2, 2, 3), (2, 1, 2, 3), (1, 2, 3)],
    (7, 1): [(1, 4, 2), (1, 5, 2), (1, 4, 2, 1, 64)],
}


def shape_of(images, channels, side, size, stride, dtype):
    if isinstance(side, tuple):
        return Shape(images, channels, side, (1, size), (1, stride), (0, size // 2), dtype.itemsize)
    return Shape(images, channels, (side,) * 2, (size,) * 2, (stride,) * 2, (size // 2,) * 2, dtype.itemsize)


def choices(key, backward):
    own, others = (tuning.BACKWARD, BACKWARD) if backward else (tuning.FORWARD, FORWARD)
    return [own[key], *(Tiles(*fields) for fields in others[key] if Tiles(*fields) != own[key])]


def candidates(case, backward):
    shape = shape_of(*case)
    return [tuning.fitted(tiles, shape) for tiles in choices((shape.filter[0], shape.stride[1]), backward)]


def step(case, tiles, backward, x, weight, bias, dy):
    """As in the models, the largest filters have a bias, and the others a batch norm."""
    shape, biased = shape_of(*case), case[3] == 7
    convolution = Convolution(
        shape, 2, case[-1], DEVICE, backend.kernel_profile(DEVICE), tiles=[tiles] * len(tuning.Pass)
    )
    if backward:
        return lambda: convolution.backward(dy, x, weight, (True, True, biased))
    partials = None if biased else torch.empty(3 * convolution.splits + 1, shape.channels, device=DEVICE)
    return lambda: (convolution.forward(x, weight, bias if biased else None, partials), partials)


def compile_some(jobs, taken):
    torch.set_num_threads(1)
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(jobs):
            return
        for case, tiles, backward in jobs[number]:
            blank = torch.empty(64, dtype=case[-1], device=DEVICE)
            with launch.only_compiling():
                step(case, tiles, backward, blank, blank, blank, blank)()


def start_compiling():
    """Each process takes the next job, which has the calls that share a kernel. The longest come first."""
    jobs = {}
    for case in sorted(CASES, key=lambda case: -math.prod(shape_of(*case).filter)):
        for backward in (True, False):
            for tiles in candidates(case, backward):
                key = shape_of(*case)[3:], case[-1], tiles, backward
                jobs.setdefault(key, []).append((case, tiles, backward))
    context = multiprocessing.get_context("fork")
    arguments = list(jobs.values()), context.Value("i", 0)
    workers = [context.Process(target=compile_some, args=arguments) for _ in range(min(os.cpu_count() or 1, 16))]
    for worker in workers:
        worker.start()
    return workers


def library(case):
    """Random operands, and cuDNN's two directions on them."""
    shape, dtype, biased = shape_of(*case), case[-1], case[3] == 7

    def images(sizes):
        return torch.randn(shape.images, *sizes, shape.channels, dtype=dtype, device=DEVICE).movedim(-1, 1)

    x, dy = images(shape.input), images(shape.output)
    weight = torch.randn(shape.channels, 1, *shape.filter, dtype=dtype, device=DEVICE) / case[3]
    bias = torch.randn(shape.channels, dtype=dtype, device=DEVICE)
    geometry = shape.stride, shape.padding, (1, 1), False, (0, 0), shape.channels
    steps = (
        lambda: torch.ops.aten.convolution(x, weight, bias if biased else None, *geometry),
        lambda: torch.ops.aten.convolution_backward(dy, x, weight, bias.shape, *geometry, (True, True, biased)),
    )
    return (x, weight, bias, dy), steps


def is_close(found, expected, tolerance):
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def is_right(found, expected, backward):
    tolerance = 1e-3 if found[0].dtype == F32 else 2e-2
    if backward:
        return all(is_close(a, b, tolerance) for a, b in zip(found, expected, strict=True) if a is not None)
    y, partials = found
    if partials is not None:
        counts, means, squares = partials[1:].double().unflatten(0, (-1, 3)).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (squares + counts * (means - mean) ** 2).sum(0) / count
        true_variance, true_mean = torch.var_mean(y.float(), (0, 2, 3), correction=0)
        counted = bool((count == y.numel() // y.shape[1]).all())
        if not (counted and is_close(variance, true_variance, 1e-4) and is_close(mean + 1, true_mean + 1, 1e-4)):
            return False
    return is_close(y, expected, tolerance)


def measure(case, timer):
    operands, steps = library(case)
    (x, *_), words = operands, []
    for backward, theirs in enumerate(steps):
        ours = [step(case, tiles, backward, *operands) for tiles in candidates(case, backward)]
        expected, marks = theirs(), []
        for one in ours:
            torch.full_like(x if backward else expected, torch.nan)  # The next result gets this memory.
            marks.append("" if is_right(one(), expected, backward) else "WRONG")
        first, *times = timer.microseconds(dict(enumerate([theirs, *ours])), 5).values()
        words.append(f"{first:.0f}: " + " ".join(f"{us:.0f}{mark}" for us, mark in zip(times, marks, strict=True)))
    copy = timer.microseconds({"": lambda: torch.neg(x)}, 5)[""]
    return f"{copy:.0f} | " + " | ".join(words)


def name(case):
    images, channels, side, size, stride, dtype = case
    sizes = f"{images}x{channels}x{side[1]} 1-D" if isinstance(side, tuple) else f"{images}x{channels}x{side}"
    return f"{sizes} k{size}s{stride}" + {BF16: "", F16: " f16", F32: " f32"}[dtype]


def main():
    print("Columns, as vector.columns.per_core.stages.block; the first is the rules' choice")
    for key in FORWARD:
        lists = (" ".join(".".join(map(str, tiles)) for tiles in choices(key, backward)) for backward in (0, 1))
        print(f"{key} " + " | ".join(lists), flush=True)
    workers = start_compiling()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    timer, searched = DeviceTimer(), 0
    with torch.cuda.stream(timer.stream):
        backend.kernel_profile(DEVICE)
        while searched < len(CASES) and time.time() < START + COMPILED_BY - 8:
            for theirs in library(CASES[searched])[1]:
                theirs()
            searched += 1
        torch.backends.cudnn.benchmark = False
        for worker in workers:
            worker.join(max(START + COMPILED_BY - time.time(), 0))
            worker.kill()
        failed = sum(worker.exitcode != 0 for worker in workers)
        print(f"{time.time() - START:.0f} s: {failed} compilers unfinished; cuDNN tuned the first {searched} shapes")
        print("shape: a copy | forward, cuDNN: ours | backward, cuDNN: ours (microseconds)")
        for number, case in enumerate(CASES):
            if time.time() > START + DONE_BY:
                print(f"no time for the last {len(CASES) - number} shapes")
                break
            print(f"{name(case)}: {measure(case, timer)}", flush=True)
    print(f"done in {time.time() - START:.0f} s on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
