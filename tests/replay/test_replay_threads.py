"""Calls without gradients are replayed from any thread and stream, and each gets its own answer."""

import contextlib
import copy
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fuse_support import batch, pair
from replay_support import Net, both_ways, new_stream, on_stream, reasons, recordings
from support import DEVICE, randn
from torch import nn

import normfuse
from normfuse.graph.replay import budget, policy
from normfuse.graph.replay.lists.policy import LISTED
from normfuse.runtime import cuda_graphs, cuda_lanes

pytestmark = pytest.mark.usefixtures("replays", "threaded")

ON_GPU = DEVICE == "cuda"
THREADS, SIZES = 8, (2, 3, 5, 1) if ON_GPU else (2,)
ROUND, REQUESTS = (500, 10_000) if ON_GPU else (16, 16)
SECOND = 2 * 10**9
"""In about as many of the GPU's cycles."""


class Products(nn.Module):
    """On a GPU its sums are so long that cuBLAS splits them, through its workspace. It has nothing to fuse."""

    def __init__(self):
        super().__init__()
        self.width = 16384 if ON_GPU else 4
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in [(self.width, 64), (64, self.width)] * 2)

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x) * 3).sin()
        return x[:, :64].cos()


class Attends(nn.Module):
    """cuDNN keeps its plans for these in the thread that made them."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.head = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Linear(64, 16)

    def forward(self, x):
        y = F.relu(self.bn(self.conv(x))).flatten(2).transpose(1, 2).contiguous()[:, None]
        return self.head(F.scaled_dot_product_attention(y, y, y)[:, 0, 0] + y[:, 0, 1])


def fused_pair(name):
    """The two models, a function that makes a batch of some size, and the tolerance."""
    if name == "net":
        return *pair(Net().eval()), batch, 1e-9
    if name == "products":
        model, dtype, tolerance = Products(), torch.float32, 1e-3
    else:
        model, dtype, tolerance = Attends(), torch.float16, 1e-2
    shape = (model.width,) if name == "products" else (64, 8, 8)
    stock = model.to(DEVICE, dtype).eval()
    fused = normfuse.fuse(copy.deepcopy(stock), inductor=False)
    return fused, stock, lambda size: randn(size, *shape, dtype=dtype), tolerance


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def without_workspaces_afterwards():
    """PyTorch may keep one of cuBLAS's for each thread and stream."""
    yield
    if ON_GPU:
        synchronize()
        torch._C._cuda_clearCublasWorkspaces()


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def answer(model, x, stream=None, mode=torch.inference_mode):
    with mode(), on_stream(stream):
        return model(x)


def pools(model):
    return {recording.pool for recording in recordings(model)}


class Server:
    def __init__(self, name, way, replays):
        self.fused, self.stock, make, self.tolerance = fused_pair(name)
        self.way, self.replays, self.streams = way, replays, [new_stream() for _ in range(THREADS)]
        self.inputs = [make(size) for size in itertools.islice(itertools.cycle(SIZES), 37)]
        if way == "new threads":  # While one traced, the others would run in eager, and cuDNN would plan in each.
            for x in self.inputs[: len(SIZES)]:
                answer(self.fused, x)
        self.expect()

    def expect(self):
        self.expected = [answer(self.stock, x) for x in self.inputs]
        synchronize()

    def request(self, worker, x):
        if self.way == "new threads":
            return in_a_thread(answer, self.fused, x)
        streams = {"default stream": lambda: None, "own streams": lambda: self.streams[worker]}
        return answer(self.fused, x, streams.get(self.way, new_stream)())

    def serve(self, count=ROUND):
        """Checks the answers only at the end, so that many are in flight. Returns the share that was replayed."""
        before, numbers = len(self.replays), [number % len(self.inputs) for number in range(count)]

        def work(worker):
            return [(self.request(worker, self.inputs[n]), self.expected[n]) for n in numbers[worker::THREADS]]

        with ThreadPoolExecutor(THREADS) as workers:
            pairs = [both for some in workers.map(work, range(THREADS)) for both in some]
        synchronize()
        found, expected = map(torch.cat, zip(*pairs, strict=True))
        torch.testing.assert_close(found, expected, rtol=self.tolerance, atol=self.tolerance)
        return (len(self.replays) - before) / count

    def warm_up(self):
        assert any(self.serve(ROUND // 2) >= 1 for _ in range(30)), normfuse.status(self.fused)


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("products", way) for way in ("default stream", "own streams", "new streams", "new threads")),
        ("net", "own streams"),
        *(gpu("net", way) for way in ("default stream", "new streams")),
        gpu("attends", "new threads"),
    ],
)
def test_threads_get_their_own_answers_in_flat_memory(replays, name, way):
    server = Server(name, way, replays)
    server.warm_up()
    # A lane borrows recordings until it has its own, and each thread that makes one gets workspaces for cuBLAS.
    for _ in range(10 if ON_GPU else 1):
        before = len(recordings(server.fused))
        server.serve()
        if len(recordings(server.fused)) == before:
            break
    reserved = torch.cuda.memory_reserved() if ON_GPU else 0
    shares = [server.serve() for _ in range(REQUESTS // ROUND)]
    assert sum(shares) >= (0.99 if ON_GPU else 0.5) * len(shares)
    assert len(pools(server.fused)) <= (cuda_lanes.SHARED_LANES if "streams" in way else 1)
    assert not ON_GPU or torch.cuda.memory_reserved() <= reserved + (128 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["products", "net"])
def test_requests_that_the_gpu_starts_together_do_not_mix(replays, name):
    """Otherwise the GPU finishes each request before the CPU has issued the next."""
    server = Server(name, "own streams", replays)
    server.warm_up()
    for _ in range(5):
        torch.cuda._sleep(SECOND // 2)
        for stream in server.streams:
            stream.wait_stream(torch.cuda.current_stream())
        assert server.serve(200) > 0.9
    assert len(pools(server.fused)) == cuda_lanes.SHARED_LANES


@pytest.mark.gpu
def test_a_slow_stream_does_not_hold_up_the_others(replays):
    (fused, stock), x = pair(Net().eval()), batch()
    slow, *others = streams = [new_stream() for _ in range(cuda_lanes.SHARED_LANES)]
    synchronize()
    for stream in streams * 4:
        answer(fused, x, stream)
    synchronize()
    replays.clear()
    with on_stream(slow):
        torch.cuda._sleep(2 * SECOND)
    found = [answer(fused, x, stream) for stream in streams]
    while not any(stream.query() for stream in others):
        pass
    assert not slow.query() and len(replays) == len(streams)
    synchronize()
    torch.testing.assert_close(found, [answer(stock, x)] * len(streams))


@pytest.mark.gpu
def test_a_pool_outlasts_the_replays_in_flight(replays):
    (fused, stock), x, stream = pair(Net().eval()), batch(), new_stream()
    synchronize()
    for _ in range(3):
        answer(fused, x, stream)
    with on_stream(stream):
        torch.cuda._sleep(SECOND // 2)
    found = answer(fused, x, stream)
    normfuse.unfuse(fused)
    gc.collect()
    torch.cuda.empty_cache()
    litter = [torch.full((1 << 17,), 7.0, device=DEVICE) for _ in range(64)]
    synchronize()
    torch.testing.assert_close(found, answer(stock, x))
    assert len(replays) == 2 and all((tensor == 7).all() for tensor in litter)


@pytest.mark.gpu
def test_a_call_in_the_callers_own_capture_is_not_replayed(replays):
    (fused, stock), x, stream, graph = pair(Net().eval()), batch(), new_stream(), torch.cuda.CUDAGraph()
    synchronize()
    for _ in range(3):
        answer(fused, x, stream, torch.no_grad)
    with torch.no_grad(), torch.cuda.graph(graph, stream=stream):
        found = fused(x)
    x.copy_(batch())
    graph.replay()
    torch.testing.assert_close(found, answer(stock, x))
    assert len(replays) == 1


@pytest.mark.parametrize("name", ["products", gpu("net")])
def test_new_weights_count_from_the_next_request(replays, name):
    server = Server(name, "own streams", replays)
    for assign in (False, True, False):
        server.warm_up()
        for model in (server.fused, server.stock):
            state = {key: value * 0.9 if value.dim() else value for key, value in model.state_dict().items()}
            model.load_state_dict(state, assign=assign)
        server.expect()
    assert server.serve() > 0.5


@pytest.mark.parametrize(("name", "way"), [("products", "default stream"), gpu("net", "own streams")])
def test_the_main_thread_takes_gradients_meanwhile(replays, name, way):
    server, outcomes = Server(name, way, replays), []

    def train():
        keeps, found = len(outcomes) % 8 == 7, []  # Such a backward pass runs on the capture stream.
        for model in (server.fused, server.stock):
            model.zero_grad()
            model(server.inputs[len(outcomes) // 4 % 2]).sin().sum().backward(retain_graph=keeps)
            found.append([parameter.grad for parameter in model.parameters()])
        torch.testing.assert_close(*found, rtol=10 * server.tolerance, atol=10 * server.tolerance)
        outcomes.append(reasons(server.fused))

    def serve():
        server.warm_up()
        return [server.serve() for _ in range(4 if ON_GPU else 1)]

    for _ in range(2):
        train()
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(serve)
        while not serving.done():
            train()
    assert serving.result() and policy.REPLAYED in outcomes
    assert any(not pool.lane.has_backward for pool in pools(server.fused))


def test_a_worker_draws_eagers_numbers_and_updates_the_statistics(replays):
    models, x, stream, found = pair(Net()), batch(), new_stream(), []
    synchronize()
    for model in models:
        torch.manual_seed(0)
        found.append(([in_a_thread(answer, model, x, stream, torch.no_grad) for _ in range(4)], model.state_dict()))
    synchronize()
    torch.testing.assert_close(*found)
    assert len(replays) == 2


@both_ways
def test_a_model_that_was_made_in_inference_mode_is_replayed(replays):
    with torch.inference_mode():
        models, x = pair(Net().eval()), batch()
    for mode in (torch.inference_mode, torch.no_grad):
        replays.clear()
        for _ in range(3):
            with torch.inference_mode():
                for model in models:
                    model.bn.running_mean.add_(1)
            found, expected = (in_a_thread(answer, model, x, None, mode) for model in models)
            torch.testing.assert_close(found, expected)
            assert (found.is_inference(), found.requires_grad) == (expected.is_inference(), expected.requires_grad)
        assert replays


@pytest.fixture
def served(replays):
    """A model that has been recorded for worker threads on the default stream, and a batch."""
    fused, _, make, _ = fused_pair("products")
    x = make(2)
    for _ in range(3):
        in_a_thread(answer, fused, x)
    synchronize()
    assert replays.pop() and not replays
    return fused, x


def test_without_memory_for_its_own_pool_a_stream_shares_one(served, replays, monkeypatch):
    monkeypatch.setattr(type(cuda_graphs.recorder(served[1].device)), "room", lambda self: 0)
    for _ in range(6):
        answer(*served, new_stream())
    assert len(replays) == 6 and len(pools(served[0])) == 1


def test_threads_go_on_during_a_recording(served, replays, monkeypatch):
    cut, outcomes = cuda_graphs.Capture.cut, []

    def interrupted(capture):
        for stream in (None, new_stream()):
            outcomes.append(in_a_thread(lambda stream=stream: (answer(*served, stream), reasons(served[0]))[1]))
        in_a_thread(cuda_graphs.release_cache)
        return cut(capture)

    monkeypatch.setattr(cuda_graphs.Capture, "cut", interrupted)
    answer(*served, new_stream())
    assert outcomes == [policy.REPLAYED] * 2 and len(pools(served[0])) == 2


def test_the_workers_pool_is_freed_once_they_stop(served, monkeypatch):
    monkeypatch.setattr(policy, "SHARED_SLOWNESS", 2)
    monkeypatch.setattr(budget, "IDLE_CALLS", 4)
    for _ in range(32):
        answer(*served)
    assert [pool.lane for pool in pools(served[0])] == [cuda_graphs.recorder(served[1].device).main_lane]


@pytest.mark.parametrize("obstacle", ["gradients", "cudnn.benchmark"])
def test_what_a_worker_cannot_record_is_not_replayed(monkeypatch, obstacle):
    monkeypatch.setenv("NORMFUSE_LAUNCH_LISTS", "1")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", obstacle != "gradients")
    fused, _, make, _ = fused_pair("products")
    mode = contextlib.nullcontext if obstacle == "gradients" else torch.no_grad
    reason = in_a_thread(lambda: [(answer(fused, make(2), None, mode), reasons(fused))[1] for _ in range(5)][-1])
    assert obstacle in reason and (LISTED in reason) == (obstacle != "gradients") and not recordings(fused)


def test_a_stream_keeps_its_lane_and_a_new_one_takes_the_least_used():
    lanes = cuda_lanes.SharedLanes([cuda_lanes.SharedLane(torch.device("cpu"), None) for _ in range(2)])
    first, second, again, third, last = map(lanes.choose, (0, 5, 0, 6, 0))
    assert first is again is last and second is third is not first
