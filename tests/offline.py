"""Compiles, for a named target and with no GPU, the kernels that a call would launch."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from normfuse.runtime import backend
from normfuse.runtime.launch import Launch
from normfuse.runtime.plans import clear_plans
from normfuse.runtime.profiles import PROFILES, device_profile


def _nvidia(capability, cores, shared_memory):
    properties = types.SimpleNamespace(
        major=capability // 10, multi_processor_count=cores, shared_memory_per_block_optin=shared_memory
    )
    with mock.patch.object(torch.cuda, "get_device_properties", lambda _: properties):
        return GPUTarget("cuda", capability, 32), device_profile.__wrapped__(torch.device("cuda", 0), "nvidia")


TARGETS = {
    "sm_80": _nvidia(80, 108, 166912),
    "sm_89": _nvidia(89, 128, 101376),
    "sm_90": _nvidia(90, 132, 232448),
    "sm_100": _nvidia(100, 148, 232448),
    "sm_120": _nvidia(120, 170, 101376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), dataclasses.replace(PROFILES["amd"], cores=304, shared_memory=65536)),
}


@contextlib.contextmanager
def compiling(name):
    """Inside, operators on CPU tensors compile their kernels and run nothing. Yields the list of compiled kernels."""
    target, profile = TARGETS[name]
    profile = dataclasses.replace(profile, checks_convolutions=False)  # There are no results to check.
    compiler = make_backend(target)
    compiled = []

    def compile_only(launch, **given):
        kernel, options = launch.kernel, dict(launch.options)
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        bound = bind(*launch.arguments(given), *launch.fixed, **options)
        options, signature, constants, attributes = kernel._pack_args(compiler, options, *bound)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled.append(triton.compile(source, target=target, options=options.__dict__))

    clear_plans()
    with (
        mock.patch.object(backend, "kernel_profile", lambda *_: profile),
        mock.patch.object(Launch, "__call__", compile_only),
    ):
        yield compiled
    clear_plans()


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def resources(kernel):
    """Registers a thread, and bytes of stack, which is where spills go."""
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "--dump-resource-usage"))
    return int(usage[1]), int(usage[2])


def loads_16_bytes(kernel):
    return re.search(r"(LDG|LDGSTS)\S*\.128", cuobjdump(kernel, "--dump-sass")) is not None
