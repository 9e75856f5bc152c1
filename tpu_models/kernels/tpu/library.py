"""tokamax, imported when a kernel is first traced, so that planning needs none."""

import functools
import logging
from typing import Any


@functools.cache
def load() -> Any:
    import tokamax

    # It has tuned few shapes, and would warn about each of ours with a screenful of arguments.
    logging.getLogger("absl").addFilter(lambda record: "Autotuning cache miss" not in str(record.msg))
    return tokamax
