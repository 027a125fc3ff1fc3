"""The actor that stands for a command, so that its replicas can tell when it has gone."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import InputError

_NAMESPACE = "codemill"


class _Owner:
    """Ray ends it with the process that made it, however that process ends."""

    def __init__(self) -> None:
        self._left = asyncio.Event()

    async def leave(self) -> None:
        self._left.set()

    async def wait(self) -> None:
        await self._left.wait()


def claim(app: str) -> Any:
    """An app has one owner at a time."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": app, "namespace": _NAMESPACE, "scheduling_strategy": here}
    # Each replica keeps a call of `wait` open, and `leave` must still get in.
    actor = ray.remote(num_cpus=0, max_concurrency=1 << 17)(_Owner)
    try:
        return actor.options(**options).remote()
    except ValueError:
        raise InputError(f"another command runs the app `{app}` on this cluster") from None


def leave(app: str) -> None:
    ray.get_actor(app, _NAMESPACE).leave.remote()


def has_left_in_order(app: str) -> bool:
    """Block until the app's owner leaves, or is killed."""
    with suppress(ValueError, ray.exceptions.RayActorError):
        ray.get(ray.get_actor(app, _NAMESPACE).wait.remote())
        return True
    return False
