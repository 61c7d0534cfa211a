"""Generators under capture."""

import pytest
import torch

from support import assert_replay_is_eager, assert_same_bits, captured


def rand(generator=None):
    return torch.rand(70, device="npu", generator=generator)


def seed_and_offset(state):
    return state.view(torch.int64).tolist()


@pytest.fixture(params=["default", "user"])
def generator(request):
    default = torch.npu.default_generators[0]
    return (default if request.param == "default" else torch.Generator("npu")).manual_seed(5)


DRAWS = {
    "normal": lambda x: torch.randn_like(x, dtype=torch.float64),
    "integers": lambda x: torch.randint(1000, (50,), device="npu"),
    "dropout": lambda x: torch.dropout(x, 0.5, True) + torch.dropout(x, 0.5, True),
    "permutation": lambda x: torch.randperm(50, device="npu"),
    "multinomial": lambda x: (x[0].multinomial(3), x[0].multinomial(3, True)),
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "unused": lambda x: (rand(), rand())[1],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_replay_draws_what_eager_mode_would(draw):
    assert_replay_is_eager(draw, torch.rand(2, 9, 16, device="npu"))


def test_capture_counts_from_zero_and_leaves_the_offset_alone(generator):
    generator.set_offset(400)

    def look():
        first = generator.get_state()
        rand(generator)
        return seed_and_offset(first), seed_and_offset(generator.get_state())

    graph, states = captured(look)
    assert states == ([5, 0], [5, 4])
    assert generator.get_offset() == 400
    graph.replay()
    assert generator.get_offset() == 404


@pytest.mark.parametrize("final", [0, 4, 40])
def test_the_increment_is_the_final_counter(generator, final):
    def draw():
        drawn = rand(generator), rand(generator)
        generator.set_state(torch.tensor([5, final]).view(torch.uint8))
        return drawn

    graph, drawn = captured(draw)
    graph.replay()
    assert generator.get_offset() == final
    generator.manual_seed(5)
    assert_same_bits(drawn, (rand(generator), rand(generator)))


def test_the_same_seed_changes_nothing_and_another_is_refused(generator):
    def draw():
        first = rand(generator)
        generator.manual_seed(5)
        with pytest.raises(RuntimeError, match="only if new seed is the same as the original"):
            generator.manual_seed(6)
        return first, rand(generator)

    graph, drawn = captured(draw)
    generator.manual_seed(9)
    graph.replay()
    generator.manual_seed(9)
    assert_same_bits(drawn, (rand(generator), rand(generator)))


@pytest.mark.parametrize(
    "deed",
    [
        torch.Generator.seed,
        torch.Generator.get_offset,
        torch.Generator.clone_state,
        lambda generator: generator.set_offset(8),
        lambda generator: torch.Generator("npu"),
    ],
)
def test_what_needs_the_real_offset_is_refused(generator, deed):
    with pytest.raises(RuntimeError, match="during NPU graph capture"):
        captured(deed, generator)
    assert seed_and_offset(generator.get_state()) == [5, 0]


def test_graphs_and_eager_code_share_a_generator(generator):
    once, a = captured(rand, generator)
    twice, b = captured(lambda: rand(generator) - rand(generator))
    seen = []
    for graph, result in ((twice, b), (once, a), (twice, b)):
        graph.replay()
        seen += [result.clone(), rand(generator)]
    generator.manual_seed(5)
    draws = [rand(generator) for _ in range(8)]
    assert_same_bits(seen, [draws[0] - draws[1], *draws[2:5], draws[5] - draws[6], draws[7]])


def test_one_graph_draws_from_several_states():
    default = torch.npu.default_generators[0]
    original, other = default.graphsafe_get_state(), torch.Generator("npu").manual_seed(3)
    graph = torch.npu.NPUGraph()
    graph.register_generator_state(other)
    with pytest.raises(RuntimeError, match="Expected an npu generator"):
        graph.register_generator_state(torch.Generator())

    def draw():
        first = rand()
        default.graphsafe_set_state(other)
        second = rand() + rand()
        default.graphsafe_set_state(original)
        return first * second

    with torch.npu.graph(graph):
        drawn = draw()
    graph.replay()
    assert (default.get_offset(), other.get_offset()) == (4, 8)
    default.set_offset(0), other.set_offset(0)
    assert_same_bits(drawn, draw())


def test_a_graph_outlives_its_generator():
    graph, drawn = captured(rand, torch.Generator("npu").manual_seed(2))
    graph.replay()
    assert_same_bits(drawn, rand(torch.Generator("npu").manual_seed(2)))


def test_a_state_saved_in_one_graph_is_restored_by_another_or_by_eager_code():
    saving, (_, state, drawn) = captured(lambda: (rand(), torch.npu.get_rng_state(), rand()))

    def redraw():
        with torch.random.fork_rng(device_type="npu"):
            torch.npu.set_rng_state(state)
            return rand()

    restoring, again = captured(redraw)
    with pytest.raises(RuntimeError, match="must be replayed first"):
        restoring.replay()
    for _ in range(2):
        saving.replay()
        rand()
        restoring.replay()
        assert_same_bits([again, redraw()], [drawn, drawn])
