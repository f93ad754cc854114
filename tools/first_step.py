"""Times a model's first training step in fresh processes, with empty compile caches and then with full ones.

    python tools/first_step.py [MODEL [PEER]]

Eager and `fuse` get the model as written, and torch.compile gets it in channels-last. With PEER, one step is timed in
this process, on the caches as they are.
"""

import os
import subprocess
import sys
import tempfile
import time


def first_step(name: str, peer: str) -> float:
    import torch

    import normfuse
    from normfuse.bench import loading, timing, trainer

    workload = loading.load(name, loading.Request(size=224))
    workload.place("cuda", channels_last=peer == "compile")
    inputs, start = workload.inputs(256), time.perf_counter()
    model = {"eager": lambda model: model, "fuse": normfuse.fuse, "compile": torch.compile}[peer](workload.model)
    trainer.Trainer(model, inputs, torch.bfloat16, "cuda").step()
    timing.synchronize()
    return time.perf_counter() - start


def main(name: str = "torchvision:resnet50", peer: str = "") -> None:
    if peer:
        print(f"{first_step(name, peer):.1f} s", flush=True)
        return
    for peer, states in (("eager", [""]), ("fuse", ["cold", "warm"]), ("compile", ["cold", "warm"])):
        with tempfile.TemporaryDirectory() as caches:
            environment = os.environ | {"TRITON_CACHE_DIR": f"{caches}/triton", "TORCHINDUCTOR_CACHE_DIR": caches}
            for state in states:
                print(peer, state, end=": ", flush=True)
                subprocess.run([sys.executable, __file__, name, peer], env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
