"""The operators for which the CPU has no kernel, or one that rounds otherwise than CUDA's."""

import torch

aten = torch.ops.aten


def register():
    """Return the library that holds the kernels, which last as long as it does."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        library.impl(name, _softmax(getattr(aten, name).out), "CUDA")
        library.impl(backward, _softmax_backward(getattr(aten, backward).out), "CUDA")
    library.impl("record_stream", lambda tensor, stream: None, "CUDA")
    return library


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


# CUDA calculates a 16-bit softmax in float32, and rounds only the result.
def _softmax(into):
    def kernel(x, dim, half_to_float):
        wide = _wide(x)
        result = into(wide, dim, False, out=wide.new_empty(x.shape))
        return result if half_to_float else result.to(x.dtype)

    return kernel


def _softmax_backward(into):
    name = into._schema.arguments[-1].name

    def kernel(gradient, output, dim, input_dtype):
        wide = _wide(gradient)
        result = into(wide, _wide(output), dim, wide.dtype, **{name: wide.new_empty(wide.shape)})
        return result.to(input_dtype)

    return kernel
