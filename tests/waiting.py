import time


def wait_until(condition, timeout_s=120):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value
