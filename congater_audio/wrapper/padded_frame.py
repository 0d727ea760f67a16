"""Letting an ONNX file take Wav2Vec2-BERT's features as its extractor gives them, without their mask.

That extractor stacks frames in pairs, and pads the last pair if the number of frames is odd. The
steps that drop such a pair are written in ONNX, because torch's exporter would have to carry a
length that depends on the data through the whole model.
"""

from pathlib import Path

import onnx
import onnx.parser

_END_OF_AXIS = 2**62  # ONNX clamps the end of a slice to the length of its axis

# Take the second half of the last pair. If all of it equals the padding, slice that pair off.
_STEPS = """
drop (float[batch, frames, width] given) => (float[batch, whole, width] kept) {{
    start = Constant<value_ints = [-1, -{bands}]>()
    end = Constant<value_ints = [{end_of_axis}, {end_of_axis}]>()
    axes = Constant<value_ints = [1, 2]>()
    tail = Slice(given, start, end, axes)

    padding = Constant<value_float = {padding:f}>()
    offset = Sub(tail, padding)
    distance = ReduceL1<keepdims = 0>(offset)
    nothing = Constant<value_float = 0.0>()
    is_padded = Equal(distance, nothing)

    zero = Constant<value_ints = [0]>()
    before_last = Constant<value_ints = [-1]>()
    behind_last = Constant<value_ints = [{end_of_axis}]>()
    stop = Where(is_padded, before_last, behind_last)
    time = Constant<value_ints = [1]>()
    kept = Slice(given, zero, stop, time)
}}
"""


def drop_padded_frame(path: Path, *, bands: int, padding: float) -> None:
    """Rewrite an ONNX file so that it leaves out the last frame of its first input, if that is padded.

    The frame counts as padded if its last `bands` values all equal `padding`.
    """
    model = onnx.load_from_string(path.read_bytes())
    features = model.graph.input[0]
    steps = onnx.parser.parse_graph(_STEPS.format(bands=bands, padding=padding, end_of_axis=_END_OF_AXIS))
    steps = onnx.compose.add_prefix_graph(steps, "padded_frame.")
    _read_instead(model.graph, features.name, steps.output[0].name)
    _read_instead(steps, steps.input[0].name, features.name)
    for node in reversed(steps.node):
        model.graph.node.insert(0, node)
    features.type.tensor_type.shape.dim[1].dim_param = "frames"
    path.write_bytes(model.SerializeToString())


def _read_instead(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Make every node that reads the value `old` read `new`."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
