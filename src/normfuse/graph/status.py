"""`status`: what a fused model's latest calls did."""

from torch import nn

from normfuse.graph.capture.install import regions
from normfuse.graph.report import table


class Status(str):
    """What `status` printed. An interactive prompt does not show it again."""

    def __repr__(self) -> str:
        return ""


def status(model: nn.Module) -> Status:
    """Prints, for each region that has been called, what its latest call did: fused, replayed, or why not."""
    found = regions(model)
    rows = [(name or "(model)", str(region.calls), region.latest) for name, region in found.items() if region.latest]
    if rows:
        text = "\n".join(table([("region", "calls", "latest call"), *rows]))
    elif len(found) > 1:
        text = "Neither the model nor a part with a norm has been called, outside torch.compile and transforms."
    else:
        text = "The model has not been called, and no part of it has a norm." if found else "The model is not fused."
    print(text)
    return Status(text)
