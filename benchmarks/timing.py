"""Wall-clock timing, used for perceptron_xp and its peers alike."""

import time

from .arguments import settings

MAX_REPEATS = 2000


def time_call(function, *arguments):
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_best_call(function, setup=tuple, min_seconds=0.4):
    """Return the minimum seconds of repeated calls, and the last result.

    `setup` returns each call's arguments, and is not timed. The first call may compile,
    so it doesn't count towards `min_seconds`. On a GPU, `function` must synchronize.
    """
    first_seconds, result = time_call(function, *setup())
    if settings.tiny:
        return first_seconds, result
    times = []
    while len(times) < MAX_REPEATS and (sum(times) < min_seconds or len(times) < 2):
        seconds, result = time_call(function, *setup())
        times.append(seconds)
        if seconds > 1:
            break
    return min(first_seconds, *times), result
