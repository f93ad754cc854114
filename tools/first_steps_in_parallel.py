"""Runs a fused ResNet-18's first training step in many fresh processes at once, on one kernel cache, against eager.

The cache is empty in the first round. Exits non-zero if any process fails. Without a GPU, `fuse` uses PyTorch's
operators, which tests only this script: `--device cpu --processes 2 --rounds 1`.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor


def first_step(device: str) -> float:
    """The largest error of a result, as a share of what is allowed."""
    import torch
    import torchvision

    import normfuse

    sys.setswitchinterval(1e-5)  # Makes races between threads likelier.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    eager = torchvision.models.resnet18(num_classes=10).to(device, memory_format=torch.channels_last)
    images = torch.randn(8, 3, 64, 64, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (8,), device=device)

    def results(model: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        loss = torch.nn.functional.cross_entropy(model(images.to(dtype)), labels)
        loss.backward()
        gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
        return {"loss": loss.detach()} | gradients | dict(model.named_buffers())

    fused, exact = normfuse.fuse(copy.deepcopy(eager)), copy.deepcopy(eager).double()
    ours, theirs, truth = results(fused, torch.float32), results(eager, torch.float32), results(exact, torch.float64)
    if device == "cuda" and "normfuse.ops.routes.batch_norm.kernels" not in sys.modules:
        sys.exit("no batch norm was fused")
    worst = 0.0
    for name, value in truth.items():
        error, eagers = ((found[name].double() - value).norm().item() for found in (ours, theirs))
        # Rounding can flip a ReLU or a max-pool's winner, and one flip moves a gradient by up to about 1%.
        allowed = 2 * eagers + (3e-2 if name.endswith(".grad") else 1e-4) * value.double().norm().item()
        if not error <= allowed:
            sys.exit(f"{name}: error {error:.3g}, eager's {eagers:.3g}, allowed {allowed:.3g}")
        worst = max(worst, error / allowed)
    return worst


def run_child(device: str, cache: str) -> float | str:
    """What `first_step` returned in a new process, or how it failed."""
    environment = os.environ | {"TRITON_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    environment["NORMFUSE_BACKEND"] = "triton" if device == "cuda" else "auto"
    command = [sys.executable, "-Werror:normfuse:RuntimeWarning", __file__, "--child", "--device", device]
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired as error:
        return str(error)
    if result.returncode:
        return f"exit status {result.returncode}: {result.stderr[-2000:]}"
    return float(result.stdout.split()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(first_step(options.device))
        return 0
    failed = False
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.processes) as pool:
        for number in range(1, options.rounds + 1):
            start = time.perf_counter()
            outcomes = list(pool.map(lambda _: run_child(options.device, cache), range(options.processes)))
            errors = [outcome for outcome in outcomes if isinstance(outcome, float)]
            print(
                f"round {number} ({'cold' if number == 1 else 'warm'} cache): {len(errors)} of {len(outcomes)} match"
                f" eager, in {time.perf_counter() - start:.0f} s;"
                f" the largest error is {max(errors, default=float('nan')):.1%} of what is allowed",
                flush=True,
            )
            for failure in {outcome for outcome in outcomes if isinstance(outcome, str)}:
                print(failure, file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
