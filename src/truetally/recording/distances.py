"""Tells from a loss's autograd graph whether it is a distance, such as a mean squared error."""

import re
from typing import Any

# Autograd names a node for its operator, as in `MeanBackward0`.
_DISTANCE = re.compile(r"(MseLoss|SmoothL1Loss|HuberLoss|Abs|Pow)Backward\d*")
_ARITHMETIC = re.compile(
    r"(Add|Clone|Div|Index|MaskedSelect|Mean|Mul|Sqrt|Squeeze|Stack|Sum|ToCopy|View)Backward\d*"
)
_NODES_AT_MOST = 64


def is_distance(node: Any) -> bool:
    """Tell whether a `grad_fn` only scales and adds up squared or absolute differences."""
    nodes = [node]
    for node in nodes:
        if _ARITHMETIC.fullmatch(node.name()) and len(nodes) < _NODES_AT_MOST:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
        elif not _DISTANCE.fullmatch(node.name()):
            return False
    return True
