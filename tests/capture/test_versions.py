"""On a PyTorch that lacks one of the private names, a fused model runs in eager and says so once."""

import ast
import pkgutil
import warnings
from pathlib import Path

import pytest
import torch
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from support import run_python

import normfuse
from normfuse.runtime.compat import names

USED = [f"{module}:{name}" for module, used in names.USED_LATER.items() for name in used.split()]


@pytest.mark.parametrize("name", USED[1::6])
def test_a_name_that_is_gone_leaves_models_to_eager(monkeypatch, launches, name):
    owner, _, last = name.rpartition("." if "." in name.partition(":")[2] else ":")
    monkeypatch.delattr(pkgutil.resolve_name(owner), last)
    names._warned.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for models in (pair(Model(two_blocks)), pair(torch.nn.Sequential(Model(two_blocks)))):
            for _ in range(12):
                assert_same_step(*models, batch())
    [message] = [str(warning.message) for warning in caught]
    assert all(part in message for part in (last, torch.__version__, normfuse.__version__))
    assert not launches and last in normfuse.status(models[0])


def test_a_name_that_is_gone_at_import_leaves_models_to_eager():
    result = run_python("-c", """
import torch
del torch._C._are_functorch_transforms_active, torch.utils._pytree.tree_map_only
import normfuse
model = normfuse.fuse(torch.nn.BatchNorm1d(2))
print([model(torch.ones(3, 2)).sum().item() for _ in range(2)])
""")  # fmt: skip
    assert result.stdout == "[0.0, 0.0]\n" and result.stderr.count("leaves fused models to eager") == 1, result.stderr


def test_every_private_import_is_listed():
    imported = set()
    for path in Path(normfuse.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch.") and "._" in node.module:
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    listed = [name.replace(":", ".") + "." for name in USED]
    unlisted = {name for name in imported if not any(one.startswith(name + ".") for one in listed)}
    assert {name for name in unlisted if not name.startswith("torch._inductor")} == set()
