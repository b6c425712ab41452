"""Points a routine's recorded launches at a new call's arrays. Compiled by `translate`; see `routine`."""

from tegula.runtime.native import arguments
from tegula.runtime.native.translate import Word, c, machine

# A program is this header, its spans, its moves, and then launches as `entry.replay` takes them.
HEADER_WORDS = 4
IS_BUSY, SPANS, MOVES, LAUNCH_WORDS = range(HEADER_WORDS)

# A span is the bytes of one array, counted from its address. One that is not among the values stays put.
SPAN_WORDS = 5
PLACE, ADDRESS, LOW, HIGH, IS_WRITTEN = range(SPAN_WORDS)
FIXED = -1

# A move sets one word of the launches to a span's address and an offset.
MOVE_WORDS = 3
WORD, SPAN, OFFSET = range(MOVE_WORDS)


def span_of(program: Word, number: Word) -> Word:
    return machine.address(program[HEADER_WORDS + number * SPAN_WORDS])


def launches_of(program: Word) -> Word:
    return machine.address(span_of(program, program[SPANS])[program[MOVES] * MOVE_WORDS])


def writes_overlap(program: Word) -> Word:
    for number in range(program[SPANS]):
        own = span_of(program, number)
        for other_number in range(program[SPANS] if own[IS_WRITTEN] else 0):
            other = span_of(program, other_number)
            distance = other[ADDRESS] - own[ADDRESS]
            if other != own and distance + other[LOW] < own[HIGH] and own[LOW] < distance + other[HIGH]:
                return 1
    return 0


def relocate(program: Word, values: Word) -> Word:
    """Gives whether the launches can run on these values."""
    view = machine.stack(arguments.VIEW_WORDS)
    for number in range(program[SPANS]):
        span = span_of(program, number)
        if span[PLACE] != FIXED:
            if not arguments.view_array(view, c.PyTuple_GetItem(values, span[PLACE])):
                return 0
            if not view[arguments.DATA]:
                return 0
            span[ADDRESS] = view[arguments.DATA]
    for number in range(program[MOVES]):
        move = machine.address(span_of(program, program[SPANS])[number * MOVE_WORDS])
        launches_of(program)[move[WORD]] = span_of(program, move[SPAN])[ADDRESS] + move[OFFSET]
    return not writes_overlap(program)
