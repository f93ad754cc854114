"""`normfuse bench`: what it times, and its reports and charts."""

import functools
import json
import re
import types

import pytest
import torch
from cli_support import CLASS_FILE, RELEASED, ROOT
from torch._inductor import config as inductor_config

import normfuse
from normfuse.bench import report, timing
from normfuse.cli import main
from normfuse.runtime.launch import Launch


def test_bench_model_checks_times_and_writes_json(model_file, tmp_path, capsys, launches):
    assert main(["bench", "model", model_file, "--no-compile", "--json", str(tmp_path / "out.json")]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert launches and "vs eager" in capsys.readouterr().out
    assert result["format"] == 1 and result["environment"]["torch"] == torch.__version__
    assert len(result["peers"]["normfuse"]["rounds_ms"]) == 5 and result["errors"]["gradients"]["ours"] < 0.2


def test_bench_model_refuses_to_time_a_wrong_result(model_file, monkeypatch, capsys):
    monkeypatch.setattr(Launch, "__call__", lambda *args, **named: None)
    assert main(["bench", "model", model_file, "--no-compile"]) == 1
    assert "NaN or infinity in other places" in capsys.readouterr().err


@pytest.fixture
def compiles(monkeypatch):
    """Stands in for torch.compile. `.calls` has the backend, mode and layouts of each forward pass."""

    def compile(model, backend, mode):
        def watch(module, inputs):
            weight = next(module.parameters())
            state.calls.append((backend, mode, weight.stride(1) == 1, inputs[0].stride(1) == 1))
            state.frozen += [backend] * inductor_config.freezing
            state.react(mode)

        model.register_forward_pre_hook(watch)
        return model

    state = types.SimpleNamespace(calls=[], frozen=[], react=lambda mode: None)
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    monkeypatch.setattr(timing, "wall_seconds", lambda steps, **_: {name: [1.0] for name in steps})
    return state


def bench(tmp_path, *options, source=CLASS_FILE):
    (tmp_path / "nets.py").write_text(source)
    sizes = [] if "get_inputs" in source else ["--batch", "2", "--size", "5"]
    assert main(["bench", "model", f"{tmp_path}/nets.py:Net", *sizes, "--json", f"{tmp_path}/out.json", *options]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    return result, {name: (peer["layout"], peer["mode"]) for name, peer in result["peers"].items()}


VOLUMES = CLASS_FILE.replace("2d", "3d") + "import torch\ndef get_inputs(): return [torch.randn(2, 3, 4, 4, 4)]"


@pytest.mark.parametrize(
    ("options", "source", "ours", "theirs", "mode"),
    [
        ([], CLASS_FILE, "as written", "channels-last", "reduce-overhead"),
        (["--eval"], VOLUMES, "as written", "channels-last", "reduce-overhead"),
        (["--contiguous", "--mode", "max-autotune"], CLASS_FILE, "as written", "as written", "max-autotune"),
        (["--channels-last", "--mode", "default"], CLASS_FILE, "channels-last", "channels-last", "default"),
    ],
    ids=["default", "3-D", "contiguous", "channels-last"],
)
def test_each_peer_runs_in_the_layout_and_mode_that_the_report_names(
    tmp_path, monkeypatch, capsys, compiles, options, source, ours, theirs, mode
):
    fused, fuse = [], normfuse.fuse
    monkeypatch.setattr(normfuse, "fuse", lambda model: fused.append(model[0].weight.stride(1) == 1) or fuse(model))
    result, named = bench(tmp_path, "--backend", *options, source=source)
    last = theirs == "channels-last"
    assert set(compiles.calls) == {("inductor", mode, last, last), ("normfuse", mode, last, last)}
    assert set(fused) == {ours == "channels-last"} == {result["channels_last"]}
    assert named == {
        "eager": (ours, None),
        "normfuse": (ours, None),
        "compile": (theirs, mode),
        "backend": (theirs, mode),
    }
    assert (result["format"], result["mode"]) == (1, None if mode == "default" else mode)
    assert ["frozen" in note for note in result["notes"]] == [True] * ("--eval" in options)
    assert compiles.frozen == ["inductor"] * ("--eval" in options)
    out = capsys.readouterr().out
    assert re.search(rf"normfuse +\| +{ours} \| +- \|", out) and re.search(rf"compile +\| +{theirs} \| +{mode} \|", out)


def test_where_cuda_graphs_fail_only_the_unasked_mode_falls_back(tmp_path, capsys, compiles):
    def fail_while_recording(mode):
        if mode == "reduce-overhead" and len(compiles.calls) > 1:
            raise RuntimeError("capture failed")

    compiles.react = fail_while_recording
    result, named = bench(tmp_path)
    assert named["compile"] == ("channels-last", "default") and result["mode"] is None
    assert "because reduce-overhead raised RuntimeError: capture failed" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="capture failed"):
        bench(tmp_path, "--mode", "reduce-overhead")


def test_the_report_says_when_inductor_skips_cuda_graphs(tmp_path, compiles):
    from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

    compiles.react = log_cudagraph_skip_and_bump_counter
    [note] = bench(tmp_path)[0]["notes"]
    assert "out of CUDA graphs" in note


def test_a_model_that_fails_in_channels_last_is_compiled_as_written(tmp_path, capsys, compiles):
    source = CLASS_FILE + "Net.forward = lambda self, x: self[1](self[0](x)).view(len(x), -1)"
    assert bench(tmp_path, source=source)[1]["compile"] == ("as written", "reduce-overhead")
    assert set(compiles.calls) == {("inductor", "reduce-overhead", False, False)}
    assert "gets the model as written, because the channels-last copy failed" in capsys.readouterr().out


def test_a_chart_names_the_variants_of_old_and_new_results(tmp_path, compiles):
    bench(tmp_path)
    results = [RELEASED / "resnet50.json", RELEASED / "resnet50_batch32.json", tmp_path / "out.json"]
    assert main(["bench", "chart", *map(str, results), "--output", str(tmp_path / "chart.svg")]) == 0
    assert re.findall(r">((?:normfuse.fuse|torch.compile).*)<", (tmp_path / "chart.svg").read_text()) == [
        "normfuse.fuse: channels-last",
        "normfuse.fuse: as written",
        "torch.compile: channels-last, default mode",
        "torch.compile: channels-last, reduce-overhead mode",
    ]


@pytest.mark.parametrize("wrong", [None, [], {"a": 1}, float("inf")], ids=str)
@pytest.mark.parametrize(
    "keys", ["format", "model", "input_shapes", "environment", "environment device", "peers", "peers normfuse speedup"]
)
def test_a_chart_of_a_wrong_type_gets_one_line(tmp_path, capsys, keys, wrong):
    result = json.loads((RELEASED / "resnet50.json").read_text())
    *outer, last = keys.split()
    functools.reduce(dict.get, outer, result)[last] = wrong
    (tmp_path / "in.json").write_text(json.dumps(result))
    assert main(["bench", "chart", str(tmp_path / "in.json"), "--output", str(tmp_path / "chart.svg")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "in.json" in line


@pytest.mark.gpu
def test_bench_ops_reports_the_share_of_copy_bandwidth(capsys):
    assert main(["bench", "ops", "blend", "64x512", "float32", "--no-compile"]) == 0
    assert "of copy" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("benchmarks/*.json"), *ROOT.glob("tests/data/**/*.json")]),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_stored_results_still_render(path):
    result = report.read_json(path)
    tables = (
        report.operator_tables
        if "cases" in result
        else report.suite_tables
        if "rows" in result
        else report.model_tables
    )
    assert tables(result)[1].row_count > 1


def test_bench_chart_draws_stored_results(tmp_path):
    results = [RELEASED / "resnet50.json", *ROOT.glob("tests/data/*.json")]
    assert main(["bench", "chart", *map(str, results), "--output", str(tmp_path / "chart.svg")]) == 0
    assert all(
        word in (tmp_path / "chart.svg").read_text() for word in ("resnet50, batch 256", "1.75", "torch.compile")
    )


def test_bench_model_times_inference(model_file, capsys, launches):
    assert main(["bench", "model", model_file, "--no-compile", "--eval"]) == 0
    assert "forward pass in eval mode" in capsys.readouterr().out
    assert "backward" not in launches[-1].kernel.__name__
