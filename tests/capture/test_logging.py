"""A logger that would say nothing is no graph break. One that would say something does."""

import functools
import logging
from unittest import mock

import torch
from fuse_support import Model, batch, pair
from torch import nn


def logs(m, x):
    m.logger.debug("hi")
    return torch.relu(m.bn(x))


def logger(name, level):
    logging.getLogger(name).setLevel(level)
    return logging.getLogger(name)


def counts(caplog, models):
    found = []
    for model in models:
        caplog.clear()
        model(batch())
        found.append(caplog.messages.count("hi"))
    return found


class Broken(nn.Sequential):
    def forward(self, x):
        print(end="")
        for block in self:
            x = block(x)
        return x


def test_equal_blocks_each_use_their_own_logger(caplog):
    model = Broken(*[Model(logs) for _ in range(3)])
    for number, block in enumerate(model):
        block.logger = logger(f"net.{number}", "DEBUG" if number == 2 else "INFO")
    assert counts(caplog, pair(model)) == [1, 1]


def test_a_logger_may_be_replaced(caplog):
    model = Model(logs)
    model.logger = logger("quiet", "INFO")
    counts(caplog, models := pair(model))
    for model in models:
        model.logger = logger("loud", "DEBUG")
    assert counts(caplog, models) == [1, 1]


def test_a_loggers_method_may_be_replaced():
    model = Model(logs)
    model.logger = logger("quiet", "INFO")
    fused, _ = pair(model)
    fused(batch())
    with mock.patch.object(fused.logger, "debug") as debug:
        fused(batch())
    assert debug.call_count == 1


def test_a_method_with_a_bounded_cache_logs_as_often_as_in_eager():
    seen = []

    class Unrepeated(logging.Logger):
        @functools.lru_cache(1)  # noqa: B019
        def once(self, message):
            seen.append(message)

    log, found = Unrepeated("q"), []
    for model in pair(Model(lambda m, x: (log.once("a"), log.once("b"), torch.relu(m.bn(x)))[2])):
        seen.clear()
        for _ in range(3):
            model(batch())
        found.append(len(seen))
    assert found == [6, 6]
