"""From a torch module to ONNX, and running the result."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
import onnxscript
import torch
from torch.distributions import Distribution

from graphher_cli.pipelines.piece import Tensors

OPSET = 18  # the first whose ScatterElements takes a maximum

# The operations that rotate a frame of reference have translations of their own. A rotated vector has components that
# would be zero but for rounding, and the normaliser enlarges those a hundredfold. So these work in float64 and round
# once, which adds no error to torch's own.
op: Any = onnxscript.opset18


def _wide(value: Any) -> Any:
    return op.Cast(value, to=onnx.TensorProto.DOUBLE)


def _constant(number: float) -> Any:
    return op.Constant(value=onnxscript.ir.tensor(number, dtype=onnxscript.ir.DataType.DOUBLE))


def _wide_cos(angle: Any) -> Any:
    return op.Sin(op.Add(angle, _constant(math.pi / 2)))  # More runtimes have Sin in float64 than have Cos.


def sin(angle: Any) -> Any:
    """`torch.sin`, in float64."""
    return op.CastLike(op.Sin(_wide(angle)), angle)


def cos(angle: Any) -> Any:
    """`torch.cos`, in float64."""
    return op.CastLike(_wide_cos(_wide(angle)), angle)


def addcmul(base: Any, first: Any, second: Any, value: float = 1.0) -> Any:
    """`torch.addcmul`, in float64."""
    product = op.Mul(op.Mul(_wide(first), _constant(float(value))), _wide(second))
    return op.CastLike(op.Add(_wide(base), product), base)


def atan2(rise: Any, run: Any) -> Any:
    """`torch.atan2`, in float64. It has torch's values on the axes too, which is where resting objects lie."""
    y, x = _wide(rise), _wide(run)
    zero, pi = _constant(0.0), _constant(math.pi)

    def negative(value: Any) -> Any:  # This is true of -0.0 too, whose inverse is -inf.
        return op.Or(op.Less(value, zero), op.Less(op.Div(_constant(1.0), value), zero))

    angle = _wide(op.Atan(op.Cast(op.Div(y, x), to=onnx.TensorProto.FLOAT)))
    half_turn = op.Where(negative(x), op.Where(negative(y), op.Neg(pi), pi), zero)
    angle = op.Add(angle, half_turn)
    # onnxruntime's Atan is float32 only, so a Newton step supplies the last bits.
    sine, cosine = op.Sin(angle), _wide_cos(angle)
    across, along = op.Sub(op.Mul(y, cosine), op.Mul(x, sine)), op.Add(op.Mul(x, cosine), op.Mul(y, sine))
    level = op.Not(op.Greater(op.Abs(y), zero))
    return op.CastLike(op.Where(level, half_turn, op.Add(angle, op.Div(across, along))), rise)


aten = torch.ops.aten
TRANSLATIONS: dict[Any, Any] = {
    aten.sin.default: sin,
    aten.cos.default: cos,
    aten.addcmul.default: addcmul,
    aten.atan2.default: atan2,
}


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Silences the exporter, which logs and prints at length even when all is well.

    It also turns off the distributions' checks of their arguments, since a traced graph cannot branch on values.
    """
    log_level = logging.root.manager.disable
    validating = Distribution._validate_args
    logging.disable(logging.CRITICAL)
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            yield
    finally:
        logging.disable(log_level)
        Distribution.set_default_validate_args(validating)


def convert(
    module: torch.nn.Module, example: Tensors, free_axes: Mapping[str, str], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Traces `module`, which takes a dict like `example`. `free_axes` names each input's first axis if it may vary."""
    shapes = {name: {0: torch.export.Dim.DYNAMIC} if name in free_axes else None for name in example}
    with _tracing():
        module(example)  # Pieces must fill their caches with real tensors before they are traced.
        # Left to trace by itself, the ONNX exporter would silently fix a size that cannot stay free.
        traced = torch.export.export(module, (example,), dynamic_shapes=(shapes,), strict=False)
        program = torch.onnx.export(
            traced,
            input_names=list(example),
            output_names=list(outputs),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The tracer's symbols, such as s17, are replaced by the axes' own names.
    first_axes = {value.name: value.type.tensor_type.shape.dim[0] for value in graph.input if value.name in free_axes}
    names = {axis.dim_param: free_axes[name] for name, axis in first_axes.items()}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.HasField("dim_param"):
                axis.dim_param = names.get(axis.dim_param, axis.dim_param)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # They hold tracebacks, with the user's paths in them.
    return model


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Loads a model into onnxruntime, on one CPU thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are raised anyway, so only fatal ones are logged.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
