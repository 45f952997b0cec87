"""What the tests that damage nested data share."""


def places(node):
    """Yield the container and the key of every value inside `node`."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])
