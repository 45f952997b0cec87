"""One module for each library, with a function for each task that the library offers.

A module may also have these, by situation. They are used only if the usual way was not right.

- `OPTIONS`: the library's remedy, as a description and further arguments for the task.
- `POLICIES`: what its docs or its own messages say, where the outcome is intended.
- `CAUSES`: why it comes out so, where nothing says that it is intended.
"""

# By the name of the package to install, which is also that of the module here.
TITLES = {
    "truetally": "truetally",
    "torchmetrics": "torchmetrics",
    "torcheval": "torcheval",
    "lightning": "Lightning",
    "transformers": "HF Trainer",
}


def module_of(library):
    return f"{__name__}.{library}"
