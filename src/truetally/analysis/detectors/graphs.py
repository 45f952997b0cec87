"""Reads an autograd graph. A node is named for its operator, as in `MeanBackward0`."""

from typing import Any

# These leave the numbers as they are.
_VIEWS = {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone"),
    *("Permute", "Transpose", "T", "Slice", "Select", "Index", "ToCopy"),
}


def operator(node: Any) -> str:
    """Return `Mean` for `MeanBackward0`, and "" for no node."""
    return "" if node is None else str(node.name()).partition("Backward")[0]


def inputs(node: Any) -> list[Any]:
    """Return the nodes that made a node's inputs, with None for an input without gradients."""
    return [earlier for earlier, _ in node.next_functions]


def behind_views(node: Any) -> Any:
    """Return the node that computed the numbers of which this one is at most a view."""
    while operator(node) in _VIEWS:
        node = inputs(node)[0]
    return node


def parameter_of(node: Any) -> Any:
    """Return the first parameter that a layer's node takes, or None."""
    sources = map(behind_views, inputs(node))
    return next((source.variable for source in sources if hasattr(source, "variable")), None)
