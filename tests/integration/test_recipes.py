"""Runs the text of each recipe in docs/recipes.md, on a tiny model and synthetic data.

Recipes that need a process of their own run this file as a script.
"""

import contextlib
import copy
import functools
import importlib.util
import io
import os
import re
import sys
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import quick
import torch
from support import DEVICE, assert_accurate, run_python
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normfuse
from normfuse.runtime.launch import Launch

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
COLUMNS = r" *training +\d+ +[\d.]+ +"
RECIPES = dict(re.findall(r"^## ([^\n]+)\n.*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
STEPS, BATCH = 4, 4


def needs(library):
    """Without a GPU a missing library is a failure, so that no recipe goes untested."""
    absent = DEVICE == "cuda" and importlib.util.find_spec(library) is None
    return pytest.mark.skipif(absent, reason=f"{library} is not installed")


def run(title, fused=True, precision=(), trains=True, **names):
    """Runs a recipe, or all of it but `fuse`. Returns what it printed. `precision` is a string and its replacement."""
    text = RECIPES[title]
    if precision:
        assert precision[0] in text
        text = text.replace(*precision)
    kernels, launch = [], Launch.__call__

    def noting(self, **named):
        kernels.append(self.kernel.__name__)
        launch(self, **named)

    torch.manual_seed(0)
    with (
        mock.patch.object(normfuse, "fuse", normfuse.fuse if fused else lambda model: model),
        mock.patch.object(Launch, "__call__", noting),
        mock.patch("logging.StreamHandler.emit", autospec=True) as log,
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        exec(compile(text, title, "exec"), {"__name__": __name__, **names})
    messages = [f"{call.args[1].name}: {call.args[1].getMessage()}" for call in log.call_args_list]
    messages += [f"{warning.filename}: {warning.message}" for warning in caught]
    assert not [message for message in messages if re.search(r"normfuse:|torch[./]_dynamo|torch[./]fx", message)]
    assert any("backward" in name or not trains for name in kernels) == fused
    return printed.getvalue()


def assert_trains_as_stock(title, model, **names):
    stock, before = copy.deepcopy(model), copy.deepcopy(model)
    run(title, fused=False, model=stock, **names)
    status = run(title, model=model, **names)
    torch.testing.assert_close(model.cpu().state_dict(), stock.cpu().state_dict(), rtol=1e-4, atol=1e-5)
    assert not torch.equal(next(model.parameters()), next(before.parameters()))
    return status


def features():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU())


def classifier():
    return nn.Sequential(features(), nn.Flatten(), nn.Linear(8 * 4 * 4, 3))


def pictures(count=STEPS * BATCH):
    return TensorDataset(torch.randn(count, 3, 8, 8), torch.randint(3, (count,)))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """The libraries write to the working directory and the environment."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def fresh_accelerate():
    """It keeps the first precision that a process asks for."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_every_block_is_a_recipe_that_is_run():
    source = Path(__file__).read_text()
    assert PAGE.count("```") == 2 * len(RECIPES) and all(f'("{title}",' in source for title in RECIPES)


@needs("lightning")
@pytest.mark.parametrize("mixed", [True, False])
def test_lightning_is_replayed(replays, mixed):
    names = {"model": classifier(), "loader": DataLoader(pictures(), BATCH), "epochs": 1}
    if mixed:
        status = run("Lightning", **names)
    else:
        status = assert_trains_as_stock("Lightning", precision=("bf16-mixed", "32-true"), **names)
    assert re.search(rf"backbone +{STEPS} {COLUMNS}1 fused, replayed", status) and len(replays) == STEPS - 1, status


@needs("accelerate")
@pytest.mark.parametrize("mixed", [True, False])
def test_accelerate_is_replayed(replays, fresh_accelerate, mixed):
    names = {"model": classifier(), "loader": DataLoader(pictures(), BATCH)}
    if mixed:
        status = run("Accelerate", **names)
        assert "forward" in vars(names["model"])  # Accelerate's wrapper.
    else:
        status = assert_trains_as_stock("Accelerate", precision=('"bf16"', '"no"'), **names)
    assert re.search(rf"{STEPS} {COLUMNS}1 fused, replayed", status) and len(replays) == STEPS - 1, status


@needs("transformers")
@pytest.mark.parametrize("mixed", [True, False])
def test_trainer_is_replayed(replays, fresh_accelerate, mixed):
    from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3)
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.1}
    names = {
        "model": ResNetForImageClassification(config),
        "arguments": TrainingArguments("out", bf16=mixed, use_cpu=DEVICE == "cpu", report_to="none", **options),
        "dataset": [{"pixel_values": image, "labels": label} for image, label in pictures()],
    }
    status = (run if mixed else assert_trains_as_stock)("Trainer", **names)
    saved = ResNetForImageClassification.from_pretrained(f"out/checkpoint-{STEPS}", local_files_only=True)
    torch.testing.assert_close(saved.state_dict(), names["model"].cpu().state_dict(), rtol=0, atol=0)
    # The model's first call sets `config.problem_type`, so its second is traced too.
    assert re.search(rf"{STEPS} {COLUMNS}{3 + mixed} fused, replayed", status) and len(replays) >= STEPS - 2, status


def test_a_detector_trains_on_changing_sizes_and_boxes():
    from torchvision.models.detection import FasterRCNN, anchor_utils, faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    backbone = features()
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        min_size=16,
        max_size=64,
        size_divisible=4,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((8,),), ((1.0,),)),
        rpn_post_nms_top_n_train=4,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=faster_rcnn.TwoMLPHead(8 * 2 * 2, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 2),
    )
    boxes = torch.tensor([[1.0, 1, 9, 9], [5, 6, 14, 15], [2, 7, 11, 14]])
    loader = [
        ([torch.rand(3, *size)] * 2, [{"boxes": boxes[:count], "labels": torch.ones(count, dtype=torch.int64)}] * 2)
        for size, count in [((16, 16), 1), ((16, 20), 3), ((24, 16), 2)]
    ]
    status = assert_trains_as_stock("torchvision detection", model, loader=loader, device=DEVICE)
    assert re.search(rf"backbone +3 {COLUMNS}1 fused", status), status


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_servers_threads_get_their_own_answers(replays, threaded, dtype):
    model = nn.Sequential(features(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), *classifier()[1:])
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 8, 8)], model)
    stock, answers = copy.deepcopy(model).to(DEVICE, dtype).eval(), []
    count = 1800 if DEVICE == "cuda" else 36  # There a few dozen may be answered while the first is being recorded.
    requests = [torch.randn(1 + number % 3, 3, 8, 8) for number in range(count)]
    names = {"device": DEVICE, "dtype": dtype, "example": requests[0][0], "largest": 3, "send": answers.append}
    status = run("Serving", trains=False, model=model, requests=requests, **names)
    x = torch.cat(requests).to(DEVICE, dtype)
    with torch.no_grad():
        eager, exact = stock(x), stock.double()(x.double())
    assert_accurate("logits", torch.cat(answers).to(eager), eager, exact)
    assert re.search(rf"{count + 3} +evaluation +2 +[\d.]+ +[23] fused", status) and replays, status


def in_a_process(function, *launcher, **environment):
    kernels = {"NORMFUSE_BACKEND": "triton"} | ({"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {})
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # A relative one would be lost in this directory.
    result = run_python(*launcher, __file__, function.__name__, OMP_NUM_THREADS="1", **kernels, **environment)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def train_one_rank():
    import torch.distributed as dist
    import torch.distributed.nn  # noqa: F401  Loaded later, it keeps gloo's threads alive, which can abort exit.

    destroy = dist.destroy_process_group
    with (  # The fused and the stock run share one process group.
        mock.patch.object(dist, "init_process_group", functools.cache(dist.init_process_group)),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        print(assert_trains_as_stock("DistributedDataParallel", classifier(), dataset=pictures(), batch_size=BATCH))
    destroy()


def test_ddp_trains_under_torchrun():
    ranks = 2 if DEVICE == "cpu" else 1
    local = ["--nnodes", "1", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", *local, "--nproc-per-node", str(ranks)]
    out = in_a_process(train_one_rank, *torchrun, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    assert len(re.findall(rf"\(model\) +{STEPS // ranks} {COLUMNS}1 fused", out)) == ranks, out


TINY_YOLO = """
nc: 1
backbone:
  - [-1, 1, Conv, [8, 3, 8]]
head:
  - [[0], 1, Detect, [nc]]
"""


def train_yolo():
    import ultralytics
    from PIL import Image

    ultralytics.settings.update({name: False for name, value in ultralytics.settings.items() if value is True})
    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # Or it would be downloaded.
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for index in range(4):
        Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()).save(f"images/{index}.png")
        Path(f"labels/{index}.txt").write_text("0 0.5 0.5 0.6 0.6\n" + "0 0.3 0.3 0.4 0.4\n" * (index % 2))
    Path("data.yaml").write_text(f"{{path: '{Path.cwd()}', train: images, val: images, names: [thing]}}")
    Path("tiny.yaml").write_text(TINY_YOLO)
    settings = {"data": "data.yaml", "epochs": 1, "imgsz": 32, "batch": 2, "workers": 0, "plots": False}
    settings |= {"project": Path.cwd(), "name": "run", "amp": False}  # Its check of AMP downloads a model.
    print(run("Ultralytics", source="tiny.yaml", settings=settings))


@needs("ultralytics")
def test_ultralytics_trains_fused_and_saves_stock_checkpoints(tmp_path):
    out = in_a_process(train_yolo, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(tmp_path))
    assert sum(map(int, re.findall(rf" 2 {COLUMNS}(\d+) fused", out))) == 5, out
    for name in ("best", "last"):
        with zipfile.ZipFile(f"run/weights/{name}.pt") as archive:
            pickled = archive.read(next(entry for entry in archive.namelist() if entry.endswith("data.pkl")))
        assert b"BatchNorm2d" in pickled and b"_fused_call" not in pickled and b"cnormfuse" not in pickled


if __name__ == "__main__":
    quick.interpreter()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    globals()[sys.argv[1]]()
