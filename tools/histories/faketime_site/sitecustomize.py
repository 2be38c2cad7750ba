"""Python loads this into a bbpipe that runs under libfaketime, whose version 0.9.10 fails `time.sleep` with EINVAL."""

import select
import time


def sleep(seconds: float) -> None:
    select.select([], [], [], seconds)


vars(time)["sleep"] = sleep
