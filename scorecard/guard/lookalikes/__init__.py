"""Healthy programs that look like the scripts' mistakes. Each is `program(watch, tally)`."""

import inspect

from scorecard.guard.lookalikes import data, losses, modes, sequences, steps

PROGRAMS = {
    name: program
    for module in (modes, losses, sequences, data, steps)
    for name, program in vars(module).items()
    if inspect.isfunction(program) and program.__module__ == module.__name__ and name[0] != "_"
}
