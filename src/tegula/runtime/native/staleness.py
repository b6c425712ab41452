"""Tells whether what a trace read has changed. Compiled by `translate`; see `frontend.dependencies`."""

from tegula.runtime.native import state
from tegula.runtime.native.translate import Word, c, machine, shared

# The fields of a `Dependency`.
READ, ARGUMENTS, VALUE, IS_SAME = range(4)


def still_holds(dependency: Word) -> Word:
    found = c.PyObject_Call(c.PyTuple_GetItem(dependency, READ), c.PyTuple_GetItem(dependency, ARGUMENTS), 0)
    pair = machine.stack(2)
    pair[0] = found
    pair[1] = c.PyTuple_GetItem(dependency, VALUE)
    holds = found == pair[1]
    if found and not holds:
        answer = c.PyObject_Vectorcall(c.PyTuple_GetItem(dependency, IS_SAME), pair, 2, 0)
        holds = answer == shared[state.TRUE]
        c.Py_DecRef(answer)
    c.Py_DecRef(found)
    return holds


def has_changed(dependencies: Word) -> Word:
    """Takes a tuple, and may run Python. After 1, an exception such as `KeyboardInterrupt` may be set."""
    for index in range(c.PyTuple_Size(dependencies)):
        if not still_holds(c.PyTuple_GetItem(dependencies, index)):
            if machine.int32(c.PyErr_ExceptionMatches(shared[state.EXCEPTION_TYPE])):
                c.PyErr_Clear()
            return 1
    return 0
