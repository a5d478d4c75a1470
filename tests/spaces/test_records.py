import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.spaces.records import RecordSpace, record_dtype


def box(shape=(), dtype=np.float32):
    return spaces.Box(0, 20, shape, dtype)


def mixed():
    neighbor = spaces.Dict(x=box(), kind=spaces.Discrete(3, start=-1), tags=spaces.Tuple([box((2,))] * 2))
    return spaces.Dict(
        {
            "a.b": box((3,), np.uint8),
            "neighbors": spaces.Tuple([neighbor] * 4),
            "odd": spaces.Tuple([spaces.MultiBinary([2, 3]), box((2, 2), np.float64)]),
            "gears": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
            "picks": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)]),
        }
    )


def uniform():
    return spaces.Dict(a=box((2,)), b=spaces.Tuple([spaces.Dict(x=box(), y=box((3,)))] * 2))


@pytest.fixture(params=[mixed, uniform, lambda: spaces.Tuple([box((2,)), box((2,))])])
def space(request):
    return RecordSpace(request.param(), seed=0)


def test_records_round_trip_through_values_of_the_nested_space(space):
    record = space.sample()
    assert record in space
    assert space.to_dict(record) in space.nested
    assert space.from_dict(space.to_dict(record)) == record
    assert space.from_jsonable(json.loads(json.dumps(space.to_jsonable([record]))))[0] == record


def test_batches_keep_their_rows(space):
    records = [space.sample() for _ in range(4)]
    batch = space.stack(records)
    assert (batch == np.stack(records)).all()
    assert (space.from_dict(space.to_dict(batch), 4) == batch).all()
    assert (space.stack(list(batch)) == batch).all()
    assert batch[1] in space
    space.store(batch, 0, records[3])
    space.store(batch, 1, batch[2])
    assert (space.gather(batch, [0, 1]) == np.stack([records[3], records[2]])).all()


def test_flatten_equals_gymnasiums_on_the_nested_space(space):
    batch = space.stack([space.sample() for _ in range(5)])
    expected = np.stack([spaces.flatten(space.nested, space.to_dict(record)) for record in batch])
    np.testing.assert_array_equal(space.flatten(batch), expected, strict=True)
    np.testing.assert_array_equal(spaces.flatten(space, batch[2]), expected[2], strict=True)
    assert spaces.flatdim(space) == expected.shape[1]
    assert expected[0] in spaces.flatten_space(space)
    assert spaces.unflatten(space, expected[2]) == batch[2]


def test_pickling_keeps_equality_and_the_random_stream(space):
    copy = pickle.loads(pickle.dumps(space))
    assert copy == space != RecordSpace(spaces.Dict(other=box()))
    assert copy.sample() == space.sample()
    assert copy.sample() in space


def test_one_assignment_sets_every_neighbor():
    space = RecordSpace(mixed())
    record = space.blank()
    record["neighbors"]["x"] = 10
    assert [neighbor["x"] for neighbor in space.to_dict(record)["neighbors"]] == [10] * 4


def test_flat_is_a_view_only_for_one_dtype():
    space = RecordSpace(uniform())
    batch = space.blank(3)
    space.flat(batch)[1] = np.arange(10)
    assert batch["b"]["x"][1].tolist() == [2, 6]
    space = RecordSpace(spaces.Dict(a=box((3,), np.uint8), b=box((), np.float64)))
    record = space.from_dict({"a": [1, 2, 3], "b": 0.5})
    assert space.flat(record).tolist() == [1, 2, 3, 0.5]
    assert not np.shares_memory(space.flat(record), record)


@pytest.mark.parametrize(("field", "value"), [("x", 21), ("x", np.nan), ("kind", 2), ("kind", -2)])
def test_values_out_of_bounds_are_not_contained(field, value):
    space = RecordSpace(mixed(), seed=0)
    record = space.sample()
    record["neighbors"][field][3] = value
    assert record not in space


def test_fields_are_aligned_and_keep_their_dtypes():
    dtype = record_dtype(mixed())
    assert dtype.isalignedstruct
    assert dtype["a.b"].base == np.uint8


def test_bad_input_is_named():
    with pytest.raises(UsageError, match=r"'a\.name' is a Text"):
        RecordSpace(spaces.Dict(a=spaces.Dict(name=spaces.Text(3))))
    with pytest.raises(UsageError, match="Dict or Tuple"):
        RecordSpace(box())
    space = RecordSpace(uniform(), seed=0)
    with pytest.raises(UsageError, match="'a' has shape"):
        space.from_dict({**space.nested.sample(), "a": [1.0]})
    with pytest.raises(UsageError, match="needs the keys"):
        space.from_dict({"a": [1.0, 2.0]})
    with pytest.raises(UsageError, match="not a record"):
        space.stack([space.sample(), np.zeros(10, np.float32)])
    with pytest.raises(UsageError, match="out of range"):
        RecordSpace(mixed()).flatten(RecordSpace(mixed()).blank())
