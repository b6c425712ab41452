"""The functions that Python calls, as `METH_FASTCALL` builtins. Compiled by `translate`."""

from tegula.runtime.native import arguments, description, pool, rerun, state, tensors
from tegula.runtime.native.translate import Word, c, machine, shared


def owned(value: Word) -> Word:
    c.Py_IncRef(value)
    return value


def conclude(outcome: Word, context: Word, culprit: Word) -> Word:
    """Gives None, or `(culprit, failure)`, or 0 with an exception set. It takes over `culprit`."""
    pool.return_context(context)
    if outcome == pool.FAILED:
        failure = c.PyBytes_FromStringAndSize(context, 8 * pool.FAILURE_WORDS)
        pair = c.PyTuple_New(2)
        c.PyTuple_SetItem(pair, 0, culprit)
        c.PyTuple_SetItem(pair, 1, failure)
        return pair
    c.Py_DecRef(culprit)
    return 0 if outcome == pool.INTERRUPTED else owned(shared[state.NONE])


def prepare() -> None:
    """Python calls this once, before any other function."""
    shared[state.PRINTING_SLOT] = c.PyThread_tss_alloc()
    c.PyThread_tss_create(shared[state.PRINTING_SLOT])


def needs_refresh() -> Word:
    """Whether `threads.refresh` has something to tell: the first settings, or that torch has arrived."""
    if not shared[state.HAS_SETTINGS]:
        return 1
    if shared[state.KNOWS_TORCH]:
        return 0
    torch = c.PyDict_GetItemWithError(shared[state.MODULES], shared[state.TORCH_NAME])
    return torch and torch != shared[state.NONE]


def must_ask_python() -> Word:
    backend = c.getenv("TEGULA_BACKEND")
    if backend and machine.load_byte(backend) and machine.int32(c.strcmp(backend, "cpu")):
        return 1
    return shared[state.CAPTURES] or needs_refresh()


def key_of(reading: Word) -> Word:
    return c.PyBytes_FromStringAndSize(reading[arguments.KEY], 8 * reading[arguments.KEY_LENGTH])


def entry_of(probe: Word) -> Word:
    return c.PyBytes_AsString(c.PyTuple_GetItem(probe, 0))


def launch(module: Word, values: Word, count: Word) -> Word:
    """Takes `(probes, modes, grid, arguments)`. Unless it ran, it gives the key that it missed, or False."""
    reading = machine.stack(arguments.READING_WORDS)
    job = machine.stack(arguments.MAX_WORDS)
    reading[arguments.KEY] = machine.stack(arguments.MAX_WORDS)
    reading[arguments.JOB] = job
    if must_ask_python() or not arguments.read_launch(reading, values[1], values[2], values[3]):
        return owned(shared[state.FALSE])
    key = key_of(reading)
    probe = key and c.PyDict_GetItemWithError(values[0], key)
    if not probe:
        return key
    c.Py_DecRef(key)
    plain_length = reading[arguments.KEY_LENGTH]
    if not arguments.vet_memory(reading, entry_of(probe)[pool.WRITTEN]):
        return owned(shared[state.FALSE])
    if reading[arguments.KEY_LENGTH] != plain_length or not entry_of(probe)[pool.BLOCKS]:
        key = key_of(reading)
        probe = key and c.PyDict_GetItemWithError(values[0], key)
        if not probe or not entry_of(probe)[pool.BLOCKS]:
            return key
        c.Py_DecRef(key)
    # The reference keeps the code loaded if another thread evicts it meanwhile.
    entry = entry_of(owned(probe))
    may_run = tensors.tell_torch(reading, c.PyTuple_GetItem(probe, 1), entry[pool.WRITTEN])
    context = may_run and pool.take_context()
    if not context:
        c.Py_DecRef(probe)
        return c.PyErr_NoMemory() if may_run else 0
    if entry[pool.OPEN_ENDED] or not pool.is_tiny(entry, pool.count_blocks(job)):
        pool.release_gil(context)
    return conclude(pool.execute(entry, job, context), context, probe)


def describe(module: Word, values: Word, count: Word) -> Word:
    """Takes a tuple, and gives its key or None; see `signature_key`."""
    reading = machine.stack(arguments.RECORDS)
    reading[arguments.KEY] = machine.stack(arguments.MAX_WORDS)
    reading[arguments.JOB] = machine.stack(arguments.MAX_WORDS)
    reading[arguments.KEY_LENGTH] = 0
    reading[arguments.JOB_LENGTH] = 0
    if count != 1 or needs_refresh() or not description.describe_value(reading, values[0]):
        return owned(shared[state.NONE])
    return key_of(reading)


def run_launches(entry: Word, size: Word) -> Word:
    end = entry + size
    context = pool.take_context()
    if not context:
        return c.PyErr_NoMemory()
    pool.release_gil(context)
    number = -1
    outcome = pool.DONE
    while entry < end and outcome == pool.DONE:
        number += 1
        job = machine.address(entry[pool.ENTRY_WORDS + 1])
        outcome = pool.execute(entry, job, context)
        entry = machine.address(job[entry[pool.ENTRY_WORDS]])
    pool.take_gil(context)
    return conclude(outcome, context, c.PyLong_FromLongLong(number))


def replay(module: Word, values: Word, count: Word) -> Word:
    """Takes bytes that hold, for each launch, an entry, the length of a job, and that job."""
    return run_launches(c.PyBytes_AsString(values[0]), c.PyBytes_Size(values[0]))


def run_again(module: Word, values: Word, count: Word) -> Word:
    """Takes a routine's program and its values. It gives what `replay` does, or False if it cannot run."""
    program = values[0][arguments.ARRAY_DATA]
    if program[rerun.IS_BUSY] or must_ask_python():
        return owned(shared[state.FALSE])
    # The GIL makes this a lock, which guards the addresses and the temporaries.
    program[rerun.IS_BUSY] = 1
    if rerun.relocate(program, values[1]):
        outcome = run_launches(rerun.launches_of(program), 8 * program[rerun.LAUNCH_WORDS])
    else:
        outcome = owned(shared[state.FALSE])
    program[rerun.IS_BUSY] = 0
    return outcome
