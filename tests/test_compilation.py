"""Compilation on the CPU, and CUDA graphs: emulated by a recorder, and real if there is a GPU.

Only this file and test_recipes.py compile on a CPU. They use the same sizes, so that they share the compiler cache.
"""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from inspect import getclosurevars
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cem_planner
import mbpo
import p2p_mpc
from tests.helpers import have_equal_weights, make_random_transitions, make_tiny_args, read_eval_returns, read_scalars

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RUNTIME_SETTINGS = [
    pytest.param(dict(precision=precision, cuda=cuda, compile=compile), marks=[requires_gpu] * cuda)
    for precision in ("float32", "bfloat16")
    for cuda, compile in [(False, False), (True, False), (True, True)]
]


class GraphRecorder(TorchDispatchMode):
    """Emulates a CUDA graph: the capture changes nothing, and a replay repeats the operations on the same memory."""

    is_capturing = False

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten_tensors = []
        self.replay_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        kwargs = kwargs or {}
        uses_mask = "index" in name and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1]))
        is_synchronizing = uses_mask or name in ("_local_scalar_dense", "nonzero", "lift_fresh")
        assert not is_synchronizing, f"{name} synchronises with the host"
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self.overwritten_tensors.append((args[0], args[0].clone()))
        outputs = operation(*args, **kwargs)
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, args, kwargs, outputs))
        return outputs

    @contextmanager
    def capture(self):
        assert not GraphRecorder.is_capturing, "captures cannot be nested"
        with patch.object(GraphRecorder, "is_capturing", True), torch.random.fork_rng(devices=[]), self:
            yield
        for tensor, original_value in reversed(self.overwritten_tensors):
            tensor.data.copy_(original_value)

    @torch.no_grad()
    def replay(self):
        assert not GraphRecorder.is_capturing, "a graph cannot be replayed during a capture"
        self.replay_count += 1
        for operation, args, kwargs, outputs in self.operations:
            for output, value in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)


def read_network_states(script, run_dir):
    _, state = script.read_checkpoint(run_dir)
    if "dice" in state:
        # DualDICE's loss is invariant to a shift of nu. The output bias, and the last hidden bias of an always active
        # unit, have zero gradient, so Adam amplifies its rounding error. Their Adam moments are still compared.
        del state["dice"]["nu.biases.1"], state["dice"]["nu.biases.2"]
    return {name: state[name] for name in ("agent", "model", "error_predictor", "dice", "model_sac") if name in state}


@pytest.mark.parametrize(
    "variant", ["mbpo", pytest.param("p2p_mpc", marks=pytest.mark.inductor), "p2p_rl", "dhmbpo"], indirect=True
)
@pytest.mark.slow(except_for=["p2p_mpc", "p2p_rl", "dhmbpo"])
def test_compiled_run_matches_eager(variant, capsys):
    variant.train(make_tiny_args(variant, run_dir="eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):  # although the buffers grow and the rollouts lengthen
        variant.train(make_tiny_args(variant, run_dir="compiled", compile=True))
    states = [read_network_states(variant, run_dir) for run_dir in ("compiled", "eager")]
    torch.testing.assert_close(*states, atol=2e-5, rtol=1e-4)
    assert read_eval_returns("compiled") == pytest.approx(read_eval_returns("eager"), rel=0.05)
    output = capsys.readouterr().err
    assert "Running uncompiled" not in output
    assert "compiling" in output


def test_python_counter_fails_as_the_comment_says():
    class Counter:
        value = 0

        def add_count(self, x):
            self.value += 1
            return x + self.value

    function = torch.compile(Counter().add_count, fullgraph=True, dynamic=False, backend="eager")
    with pytest.raises(Exception) as error_info:
        for _ in range(20):
            function(torch.ones(1))
    assert error_info.typename in Path(mbpo.__file__).read_text()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.slow(except_for=["False"])
def test_single_candidate_equals_mbpo(compile):
    baseline = mbpo.train(make_tiny_args(mbpo, run_dir="mbpo", compile=compile))
    agent = p2p_mpc.train(make_tiny_args(p2p_mpc, run_dir="p2p_mpc", compile=compile, num_candidates=1))
    assert have_equal_weights(baseline, agent)
    assert read_eval_returns("p2p_mpc") == read_eval_returns("mbpo")


def test_compiled_classifier_matches_eager():
    args = mbpo.configure_runtime(make_tiny_args(mbpo, compile=True, learn_termination=True))
    classifiers = [mbpo.TerminationModel(11, 3, replace(args, compile=compile)) for compile in (True, False)]
    assert args.compile
    classifiers[1].load_state_dict(classifiers[0].state_dict())
    with torch._dynamo.config.patch(error_on_recompile=True):
        for positive_rate in torch.linspace(0.05, 0.5, 10):
            batch = torch.randn(128, 26) + 1, torch.randn(512, 26), positive_rate
            torch.testing.assert_close(*(classifier.compiled_update(*batch) for classifier in classifiers))
    torch.testing.assert_close(*(classifier.state_dict() for classifier in classifiers), atol=2e-5, rtol=1e-4)


def test_compiled_scores_match_eager():
    """Only a new population size compiles again. A new horizon does not."""
    args = cem_planner.configure_runtime(make_tiny_args(cem_planner, compile=True))
    assert args.compile
    particles = cem_planner.ParticleDynamics(11, 3, args)
    particles.ensemble.outcome_scaler.std.fill_(0.1)
    termination = cem_planner.TerminationModel(11, 3, args)
    scorers = [
        cem_planner.TrajectoryScorer(particles, termination, lambda obs: obs[:, 0], replace(args, compile=compile))
        for compile in (True, False)
    ]
    obs = torch.tensor([1.25] + [0.0] * 10)
    for population_size, horizon, is_new_size in (7, 2, True), (5, 2, True), (7, 9, False), (5, 1, False):
        sequences = torch.rand(population_size, horizon, 3)
        scores = []
        with torch._dynamo.config.patch(error_on_recompile=not is_new_size):
            for scorer in scorers:
                torch.manual_seed(horizon)
                scores.append(scorer(obs, sequences))
        torch.testing.assert_close(*scores)


def emulate_cuda_graphs(script, monkeypatch):
    """Make `script` record and replay its graphs on the CPU. Return the wrappers' names and closure variables."""
    wrappers = []
    capture_cuda_graph = script.capture_cuda_graph

    def capture_on_cpu(function, args):
        with patch.object(script, "get_device", lambda args: torch.device("cuda")):
            wrapper = capture_cuda_graph(function, replace(args, compile=True))
        wrappers.append((getattr(function, "func", function).__qualname__, getclosurevars(wrapper).nonlocals))
        return wrapper

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # on some CPUs, compile_function returns before capturing
    monkeypatch.setattr(torch.cuda, "CUDAGraph", GraphRecorder)
    monkeypatch.setattr(torch.cuda, "graph", GraphRecorder.capture)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: GraphRecorder.is_capturing)
    monkeypatch.setattr(script, "capture_cuda_graph", capture_on_cpu)
    return wrappers


def compare_replay_with_eager(script, monkeypatch, **settings):
    """Assert that emulated CUDA graphs give an eager run's results, and return each graph's replay count by name."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    eager_agent = script.train(make_tiny_args(script, run_dir="eager", **settings))
    wrappers = emulate_cuda_graphs(script, monkeypatch)
    assert have_equal_weights(eager_agent, script.train(make_tiny_args(script, run_dir="replayed", **settings)))
    assert read_eval_returns("replayed") == read_eval_returns("eager")
    replay_counts = defaultdict(list)
    for name, variables in wrappers:
        if next(variables["call_indices"]):
            replay_counts[name].append(getattr(variables["static"].graph, "replay_count", 0))
    return replay_counts


def test_graph_replay_matches_eager(script, monkeypatch):
    """A captured Python value, a replaced tensor, reused noise or an overwritten output would change the weights."""
    settings = dict(model_train_frequency=7, updates_per_step=3)  # replays after later fits, and of the inner graphs
    replay_counts = compare_replay_with_eager(script, monkeypatch, **settings)
    assert min(map(min, replay_counts.values())) >= 2


@pytest.mark.parametrize(("updates_per_step", "inner_replay_count"), [(1, 0), (3, 6)])
@pytest.mark.slow(except_for=["3-6"])
def test_outer_graph_contains_sac_updates(monkeypatch, updates_per_step, inner_replay_count):
    """Of 45 steps with updates, 3 are warm-up calls. Only those can use the inner graph, after its own 3."""
    replay_counts = compare_replay_with_eager(mbpo, monkeypatch, updates_per_step=updates_per_step, buffer_size=53)
    assert replay_counts["SAC.update"] == [42]
    assert replay_counts["SAC.update_critics"] == [inner_replay_count]


def test_inner_function_runs_after_outer_capture(monkeypatch):
    """With one update per step, the inner function's fourth call is inside the outer graph."""
    emulate_cuda_graphs(mbpo, monkeypatch)
    agent = mbpo.train(make_tiny_args(mbpo, updates_per_step=1))
    metrics = agent.compiled_update_critics(*make_random_transitions(mbpo, agent.args.batch_size))
    assert metrics["losses/qf_loss"] > 0


def test_compiled_functions_run_on_meta_device(script, monkeypatch):
    """The meta device raises if the host reads a value, or if an operand was left on the CPU."""
    functions = {}
    example_inputs = {}
    components = {}

    def register_function(function, args):
        def record_inputs(*inputs):
            example_inputs[function.__qualname__] = inputs
            return None if function.__qualname__ == "TerminationModel.update" else function(*inputs)  # 3,000 calls

        functions.setdefault(function.__qualname__, function)  # the planner's second ensemble is never fitted
        return record_inputs

    def stop_before_run(args, run_components):
        components.update(run_components)
        raise StopIteration

    args = make_tiny_args(script, learn_termination=True)
    monkeypatch.setattr(script, "compile_function", register_function)
    script.train(args)
    functions.clear()
    monkeypatch.setattr(script, "get_device", lambda args: torch.device("meta"))
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # keeps identities, as on a GPU
    monkeypatch.setattr(script, "Run", stop_before_run)
    with pytest.raises(StopIteration):
        script.train(args)
    if script is cem_planner:
        components["agent"].scorer.get_compiled_step(1)  # created on first use
    assert example_inputs.keys() == functions.keys()
    for name, inputs in example_inputs.items():
        outputs = functions[name](*(tensor.to("meta") for tensor in inputs))
        assert all(tensor.is_meta for tensor in tree_leaves(outputs)), name


def test_float32_matmul_keeps_precision():
    left, right = torch.randn(2, 2, 256, 256)
    result = mbpo.compile_function(torch.matmul, make_tiny_args(mbpo))(left, right)
    assert (result - left.double() @ right.double()).abs().max() < 1e-3  # the error of bfloat16 is about 0.1
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("settings", RUNTIME_SETTINGS, ids=str)
def test_rollout_length_can_change(settings):
    p2p_mpc.train(make_tiny_args(p2p_mpc, run_dir="run", **settings))
    assert read_scalars("run")["model/rollout_length"] == {41: 1, 61: 2, 81: 3}


@pytest.mark.parametrize("settings", RUNTIME_SETTINGS, ids=str)
def test_plan_horizon_can_change(monkeypatch, settings):
    horizons = iter([3, 1, 4])
    monkeypatch.setattr(cem_planner, "choose_horizon", lambda errors, max_error: next(horizons))
    cem_planner.train(make_tiny_args(cem_planner, run_dir="run", plan_horizon=None, **settings))
    assert read_scalars("run")["model/plan_horizon"] == {41: 3, 61: 1, 81: 4}
