"""ResNet-18 under the libraries that own the training loop or wrap the model. Each script imports only its own."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models import resnet18


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)


def loader(run):
    return DataLoader(run.image_batches() * 1000, batch_size=None)


def _lightning(run, part_to_fuse):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = resnet18()

        def forward(self, x):
            return self.backbone(x)

        def training_step(self, batch, index):
            x, y = batch
            loss = F.cross_entropy(self.backbone(x), y)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    class Tick(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            run.tick(outputs["loss"])

    model = Classifier()
    run.prepare(model.get_submodule(part_to_fuse))
    trainer = lightning.Trainer(
        accelerator=run.device,
        devices=1,
        precision="bf16-mixed",
        max_epochs=100,
        logger=False,
        enable_checkpointing=False,
        callbacks=[Tick()],
        # Looking for a cluster would start MPI wherever mpi4py is installed.
        plugins=[LightningEnvironment()],
    )
    trainer.fit(model, loader(run))


def lightning_module(run):
    _lightning(run, "")


def lightning_backbone(run):
    _lightning(run, "backbone")


def accelerate(run):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16", cpu=run.tiny)
    model = run.prepare(resnet18())
    model, optimizer, batches = accelerator.prepare(model, sgd(model), loader(run))
    while True:
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            run.tick(loss)


def trainer(run):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = resnet18()

        def forward(self, pixel_values, labels):
            logits = self.backbone(pixel_values)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    class LossKeeper(Trainer):
        """Callbacks are not given each step's loss."""

        def training_step(self, *args, **kwargs):
            self.latest_loss = super().training_step(*args, **kwargs)
            return self.latest_loss

    class Tick(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            run.tick(trainer.latest_loss)

    batches = [{"pixel_values": x, "labels": y} for x, y in run.image_batches()]
    arguments = TrainingArguments(
        output_dir=str(run.folder / f"trainer-{run.peer}"),
        per_device_train_batch_size=64,
        max_steps=100_000,
        bf16=True,
        use_cpu=run.tiny,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,  # The batches are on the device already.
    )
    trainer = LossKeeper(
        run.prepare(Classifier()),
        arguments,
        train_dataset=list(range(64_000)),
        data_collator=lambda indices: dict(batches[indices[0] % len(batches)]),
        callbacks=[Tick()],
    )
    trainer.train()


def ddp(run):
    if not dist.is_initialized():
        rendezvous = (run.folder / f"rendezvous-{run.peer}").as_uri()
        dist.init_process_group("gloo" if run.tiny else "nccl", init_method=rendezvous, rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(run.prepare(resnet18()), device_ids=None if run.tiny else [0])
    optimizer = sgd(model)
    for x, y in itertools.cycle(run.image_batches(32)):
        optimizer.zero_grad()
        with run.autocast():
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        run.tick(loss)
