"""Does for a launch's torch tensors what `autograd.before_launch` does. Compiled by `translate`."""

from tegula.runtime.native import arguments, state
from tegula.runtime.native.translate import Word, c, machine, shared

_IMPLEMENTATION = arguments.TYPE + 1
# A C++ function that gives a bool sets only the lowest byte of its result.
_BOOL = 0xFF


def tensor_at(reading: Word, number: Word) -> Word:
    """The array of this number if it is a tensor, else 0."""
    record = arguments.record_of(reading, number)
    return record[arguments.OWNER] if record[arguments.DTYPE] < 0 else 0


def count_tensors(reading: Word, mask: Word) -> Word:
    count = 0
    for number in range(reading[arguments.ARRAY_COUNT]):
        count += mask >> number & (tensor_at(reading, number) != 0)
    return count


def tensors_among(reading: Word, mask: Word) -> Word:
    """A new tuple of the tensors among the arrays whose bits are set, or 0 with an exception set."""
    found = c.PyTuple_New(count_tensors(reading, mask))
    index = 0
    for number in range(reading[arguments.ARRAY_COUNT] if found else 0):
        if mask >> number & 1 and tensor_at(reading, number):
            c.Py_IncRef(tensor_at(reading, number))
            c.PyTuple_SetItem(found, index, tensor_at(reading, number))
            index += 1
    return found


def requires_grad(tensor: Word) -> Word:
    query = shared[state.REQUIRES_GRAD]
    return not query or machine.call(query, tensor[_IMPLEMENTATION]) & _BOOL != 0


def dispatches(tensor: Word) -> Word:
    """Whether its class has a `__torch_dispatch__` of its own."""
    if tensor[arguments.TYPE] == shared[state.TENSOR_TYPE]:
        return 0
    own = c.PyObject_GetAttrString(tensor[arguments.TYPE], "__torch_dispatch__")
    plain = own and c.PyObject_GetAttrString(shared[state.TENSOR_TYPE], "__torch_dispatch__")
    c.PyErr_Clear()
    c.Py_DecRef(own)
    c.Py_DecRef(plain)
    return own != plain


def is_observed(any_requires_grad: Word) -> Word:
    """Whether a tracer or autograd may have an interest in work on some tensors."""
    if not shared[state.IS_KEY_INCLUDED]:
        return 1
    keys = shared[state.TRACING_KEYS]
    while keys:
        if machine.call(shared[state.IS_KEY_INCLUDED], keys & 0xFFFF) & _BOOL:
            return 1
        keys >>= 16
    level = c.PyDict_GetItemWithError(shared[state.DUAL_LEVEL_OWNER], shared[state.DUAL_LEVEL_NAME])
    if not level or c.PyLong_AsLongLong(level) >= 0:
        return 1
    return any_requires_grad and machine.call(shared[state.IS_GRAD_ENABLED]) & _BOOL


def may_be_observed(reading: Word) -> Word:
    found = 0
    for number in range(reading[arguments.ARRAY_COUNT]):
        found |= tensor_at(reading, number) and requires_grad(tensor_at(reading, number))
    return is_observed(found)


def tell_torch(reading: Word, kernel: Word, written: Word) -> Word:
    """`written` has a bit for each array. Gives 0 with an exception set if the launch must not run."""
    if not count_tensors(reading, -1):
        return 1
    targets = tensors_among(reading, written)
    if may_be_observed(reading):
        every = targets and tensors_among(reading, -1)
        call = machine.stack(3)
        call[0] = kernel
        call[1] = every
        call[2] = targets
        result = every and c.PyObject_Vectorcall(shared[state.BEFORE_LAUNCH], call, 3, 0)
        c.Py_DecRef(every)
    else:
        result = targets and c.PyObject_CallOneArg(shared[state.INCREMENT_VERSIONS], targets)
    c.Py_DecRef(targets)
    c.Py_DecRef(result)
    return result != 0
