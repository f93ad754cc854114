"""The scripts, and how the harness runs each."""

from typing import NamedTuple

CHECKED_STEPS = 12
"""The steps whose results are compared with eager's."""


class Script(NamedTuple):
    module: str
    """The file with the function of the script's name."""
    first: int = 1
    """The steps that trace and compile."""
    warm_up: int = 80
    """The steps before timing, the first included. A region that is not replayed settles after about 60 calls."""
    period: int = 1
    """The steps after which the script repeats itself. A timed round is a multiple of it."""
    memory_slot: str | None = None
    """Eager runs with the same slot take turns while all scripts start."""
    profiled: bool = False


SCRIPTS = {
    "lightning_module": Script("frameworks"),
    "lightning_backbone": Script("frameworks"),
    "accelerate": Script("frameworks"),
    "trainer": Script("frameworks"),
    "ddp": Script("frameworks"),
    "gin": Script("loops", first=3),
    "dcgan": Script("loops"),
    "simclr": Script("loops"),
    "mlp": Script("loops"),
    "ema": Script("loops", period=10),
    "float16": Script("loops", period=4),
    "yolo": Script("detectors", warm_up=14, memory_slot="a", profiled=True),
    "yolo_loss": Script("detectors", first=2, warm_up=60, memory_slot="b"),
    "retinanet": Script("detectors", warm_up=14, memory_slot="a"),
    "faster_rcnn": Script("detectors", first=10, warm_up=60, memory_slot="b"),
}
TRAINING_SCRIPTS = [name for name, script in SCRIPTS.items() if script.module != "detectors"]
