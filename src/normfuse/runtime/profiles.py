"""Device profiles: the one place that knows a device's limits."""

import dataclasses
import functools
import os
from dataclasses import dataclass

import torch

HOPPER_SHARED_MEMORY = 227 << 10
STAND_INS = {"a100": 163 << 10, "rtx": 99 << 10}
"""The cards for which another may stand in, and their shared memory."""


class Unsupported(RuntimeError):
    """The kernels cannot serve this call. The message says why."""


@dataclass(frozen=True)
class Profile:
    """The limits that a plan must keep on one kind of device."""

    name: str
    cores: int = 4
    """Multiprocessors, compute units or cores. The default is the interpreter's."""
    warps: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    max_tile: int = 1 << 16
    shared_memory: int = HOPPER_SHARED_MEMORY
    """Bytes that one program may use. The default is the interpreter's."""
    grid_within_cores: bool = False
    float64: bool = True
    int64_indices: bool = True
    inline_ptx: bool = False
    dependent_launch: bool = False
    """Whether a kernel may start before its predecessor ends. It waits with inline PTX."""
    bulk_prefetch: bool = False
    """Whether inline PTX can prefetch a range of memory into L2."""
    convolutions: bool = False
    """Whether our convolution kernels run here. Their tiles must fit `shared_memory`."""
    checks_convolutions: bool = False
    """Whether those kernels have never run on such a card, so that each plan is first compared with PyTorch."""
    fused_products: bool = False
    """Whether it has Hopper's matrix instructions and 227 KB of shared memory, which wide products need."""
    channels_last: bool = False
    """Whether its library's convolutions prefer channels-last, so that `fuse` chooses layouts."""
    ordered_dispatch: bool = False
    """Whether programs start in order and run side by side, so that one may wait for its near neighbours."""
    tested: bool = False
    """Whether the tests have run on such hardware. `auto` leaves other devices to PyTorch."""
    is_stand_in: bool = False
    """Whether these are another card's limits, which Triton does not know of."""

    @property
    def max_grid(self) -> int:
        return self.cores if self.grid_within_cores else 2**31 - 1

    def fit_warps(self, wanted: int) -> int:
        """The largest allowed warp count that is no more than `wanted`."""
        return max(count for count in self.warps if count <= max(wanted, 1))

    def needs_int64(self, extent: int) -> bool:
        """Whether offsets up to `extent`, and those of the masked lanes past it, need 64 bits."""
        wide = extent + self.max_tile * self.cores * 32 >= 2**31
        if wide and not self.int64_indices:
            raise Unsupported(f"{extent} elements need 64-bit indices, which the {self.name} profile lacks")
        return wide


PROFILES = {
    profile.name: profile
    for profile in (
        Profile(
            "nvidia",
            inline_ptx=True,
            convolutions=True,
            fused_products=True,
            channels_last=True,
            ordered_dispatch=True,
            tested=True,
        ),
        Profile("amd", warps=(1, 2, 4, 8, 16)),
        Profile("intel", float64=False),
        Profile("mlu", warps=(1, 4), max_tile=8192, grid_within_cores=True, float64=False, int64_indices=False),
    )
}


def requested_profile() -> str:
    """The profile that the user named in NORMFUSE_PROFILE, or an empty string."""
    name = os.environ.get("NORMFUSE_PROFILE", "")
    if name and name not in PROFILES:
        raise ValueError(f"NORMFUSE_PROFILE is {name!r}, but must be one of {', '.join(PROFILES)}")
    return name


def native_profile(device_type: str) -> str | None:
    """The name of the profile for a PyTorch device type, if it has one."""
    return {"cuda": "amd" if torch.version.hip else "nvidia", "xpu": "intel", "mlu": "mlu"}.get(device_type)


def interpreter_profile(name: str) -> Profile:
    """A profile's limits for Triton's interpreter, which runs no PTX, and one program at a time."""
    return dataclasses.replace(PROFILES[name or "nvidia"], inline_ptx=False, ordered_dispatch=False)


@functools.cache
def device_profile(device: torch.device, name: str) -> Profile:
    """The named profile, completed with what `device` reports about itself."""
    profile = PROFILES[name]
    properties = torch.get_device_module(device).get_device_properties(device)
    if name == "nvidia" and properties.major < 8:
        raise Unsupported(f"Triton needs compute capability 8.0, and the {properties.name} has {properties.major}.x")
    # NVIDIA's, AMD's and Intel's names for it. NVIDIA reports the second too, as the 48 KB that need no opting in.
    names = ("shared_memory_per_block_optin", "shared_memory_per_block", "local_mem_size")
    shared_memory = next(filter(None, (getattr(properties, name, 0) for name in names)), profile.shared_memory)
    return dataclasses.replace(
        profile,
        shared_memory=shared_memory,
        cores=getattr(properties, "multi_processor_count", 0) or getattr(properties, "gpu_subslice_count", 1),
        float64=getattr(properties, "has_fp64", profile.float64),
        dependent_launch=profile.inline_ptx and properties.major >= 9,
        bulk_prefetch=profile.inline_ptx and properties.major >= 9,
        checks_convolutions=profile.convolutions and properties.major != 9,
        fused_products=profile.fused_products and properties.major == 9 and shared_memory >= HOPPER_SHARED_MEMORY,
    )


def requested_stand_in() -> str:
    """The card that the user named in NORMFUSE_STAND_IN, or an empty string."""
    card = os.environ.get("NORMFUSE_STAND_IN", "")
    if card and card not in STAND_INS:
        raise ValueError(f"NORMFUSE_STAND_IN is {card!r}, but must be one of {', '.join(STAND_INS)}")
    return card


def with_stand_in(profile: Profile) -> Profile:
    """An NVIDIA profile with the limits of the card that stands in, if one does."""
    if not (card := requested_stand_in()) or profile.name != "nvidia":
        return profile
    return dataclasses.replace(
        profile,
        shared_memory=min(STAND_INS[card], profile.shared_memory),
        dependent_launch=False,
        bulk_prefetch=False,
        checks_convolutions=True,
        fused_products=False,
        is_stand_in=True,
    )


def has_float64(device: torch.device) -> bool:
    """Whether PyTorch's operators can compute in float64 on `device`."""
    name = native_profile(device.type)
    return PROFILES[name].float64 if name else device.type != "mps"
