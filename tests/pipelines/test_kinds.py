import pytest
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call, Clip, Normalise, NormaliseByKind, Pipeline
from graphher_cli.spaces.graphs import graph_spaces
from graphher_cli.spaces.keys import COUNTS, LINKS, NODES

SPACE = spaces.Dict({**graph_spaces(4, 1, 3), "root": spaces.Box(-9, 9, (2,))})
LEARN = Call(learning=True)


def bodies(labels, mean, deviation, count=50):
    """Graphs with a node for each label. Column 1 and the root vary, and later nodes lie further off."""
    generator = torch.Generator().manual_seed(len(labels) + count)
    label = torch.tensor(labels, dtype=torch.float32).repeat(count)
    value = mean + label + deviation * torch.randn(len(label), generator=generator)
    return {
        NODES: torch.stack([label, value, torch.zeros_like(label)], dim=1),
        LINKS: torch.zeros((0, 2), dtype=torch.int32),
        COUNTS: torch.tensor([[len(labels), 0]] * count, dtype=torch.int32),
        "root": mean + deviation * torch.randn(count, 2, generator=generator),
    }


def joined(*batches):
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def pipeline(**arguments):
    return Pipeline([NormaliseByKind([1], ["root"], clip=1e6, **arguments)], SPACE)


def standardised(values, among):
    return (values - among.mean(0)) / among.std(0, correction=0)


CALM, WILD, OTHER = bodies([0, 1], 3, 0.1), bodies([2, 3, 4], -5, 4), bodies([7], 0, 1)


def test_each_kind_of_node_and_of_graph_has_statistics_of_its_own():
    batch, pieces = joined(CALM, WILD), pipeline()
    output = pieces(batch, LEARN)
    for label in range(5):
        rows = batch[NODES][:, 0] == label
        values = batch[NODES][rows, 1]
        torch.testing.assert_close(output[NODES][rows, 1], standardised(values, values), atol=1e-4, rtol=0)
    expected = torch.cat([standardised(body["root"], body["root"]) for body in (CALM, WILD)])
    torch.testing.assert_close(output["root"], expected, atol=1e-4, rtol=0)
    assert torch.equal(output[NODES][:, [0, 2]], batch[NODES][:, [0, 2]])
    torch.testing.assert_close(batch, joined(CALM, WILD))
    # Alone, and with labels that another machine rounded differently.
    rounded = CALM | {NODES: CALM[NODES] + torch.tensor([1e-6, 0, 0])}
    torch.testing.assert_close(pieces(rounded)[NODES][:, 1], output[NODES][:100, 1])


@pytest.mark.parametrize("seen", [[], [bodies([7], 0, 1, count=2)]], ids=["new", "rare"])
def test_a_kind_that_is_hardly_known_gets_the_statistics_of_all(seen):
    batch, pieces = joined(CALM, WILD, *seen), pipeline()
    torch.testing.assert_close(pieces(OTHER), OTHER)
    pieces(batch, LEARN)
    torch.testing.assert_close(pieces(OTHER)[NODES][:, 1], standardised(OTHER[NODES][:, 1], batch[NODES][:, 1]))


def test_hundreds_of_kinds_each_have_their_own_statistics_also_once_loaded():
    batch, pieces, loaded = bodies(list(range(150)), 0, 3), pipeline(), pipeline()
    pieces(batch, LEARN)
    loaded.set_state(pieces.get_state())
    values = batch[NODES][:, 1].reshape(50, 150)
    expected = standardised(values, values).flatten()
    torch.testing.assert_close(loaded(batch)[NODES][:, 1], expected, atol=1e-4, rtol=0)


def test_kinds_past_the_limit_are_refused():
    pipeline(max_kinds=5)(joined(CALM, WILD), LEARN)
    with pytest.raises(UsageError, match="more than 5 kinds"):
        pipeline(max_kinds=5)(joined(CALM, WILD, OTHER), LEARN)


def test_it_cannot_follow_a_piece_that_rescales_the_labels():
    pieces = Pipeline([Normalise(["root"]), Pipeline([NormaliseByKind([1])])], SPACE)
    pieces.append(Normalise(), "later")
    with pytest.raises(UsageError, match="`before: earlier`"):
        pieces.prepend(Normalise(), "earlier")
    assert pieces.names == ["normalise", "pipeline", "later"]


def test_statistics_survive_merging_saving_and_edits_and_can_be_reset():
    whole, merged, loaded, batch = pipeline(), pipeline(), pipeline(), joined(CALM, WILD, OTHER)
    parts, states = [joined(WILD, bodies([0, 1], 2, 1, count=9)), CALM], []
    whole(joined(*parts), LEARN)
    for part in parts:
        worker = pipeline()
        worker(part, LEARN)
        states.append(worker.get_state())
    merged.merge_states(states)
    loaded.set_state(whole.get_state())
    loaded.append(Clip(-1e6, 1e6))
    for other in (merged, loaded):
        torch.testing.assert_close(other(batch), whole(batch))
    whole.reset_state()
    torch.testing.assert_close(whole(batch), batch)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([0, 1, 2],), "but not all"), (([3],), "Use 0 to 2"), (([1], [NODES]), "Drop"), (([1], ["rot"]), "root")],
)
def test_bad_arguments_name_the_fix(arguments, message):
    with pytest.raises(UsageError, match=message):
        Pipeline([NormaliseByKind(*arguments)], SPACE)
