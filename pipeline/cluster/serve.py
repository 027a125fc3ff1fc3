"""`serve`: a model behind HTTP on Ray Serve, until the command is stopped."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pydantic import BaseModel, Field

from pipeline.api.profile import DEFAULT_PREFIX, EndpointProfile
from pipeline.cluster.capacity import ReplicaSettings, place, survey
from pipeline.cluster.connection import LOCAL, connected, find_cluster
from pipeline.engine.settings import EngineSettings
from pipeline.errors import InputError
from pipeline.model_files import read_config

_WATCH_INTERVAL_S = 2.0


class ServeSettings(BaseModel, frozen=True, extra="forbid"):
    host: str = Field(
        "127.0.0.1", description="the address to listen on; the routes have no authentication"
    )
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    prefix: str = Field(DEFAULT_PREFIX, description="text before each prompt of `POST /`")
    engine: EngineSettings = EngineSettings()
    scaling: ReplicaSettings = ReplicaSettings()


@contextmanager
def serving(settings: ServeSettings, address: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield a summary once the routes answer. They end with the block."""
    read_config(settings.engine.model)
    with connected(find_cluster(address) or LOCAL), ExitStack() as stack:
        from pipeline.cluster import deployment

        app, profile = deployment.SERVED_APP, EndpointProfile(settings.prefix)
        stack.enter_context(deployment.owning(app))
        placement = place(settings.engine, settings.scaling, *survey())
        deployment.start_serve((settings.host, settings.port))
        stack.callback(deployment.stop_idle_serve)
        batch = placement.engine.max_batch or 1
        stack.enter_context(deployment.deployed(app, placement, batch, profile))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield {
            "url": f"http://{host}:{settings.port}",
            **placement.engine.model_dump(),
            "replicas": f"{placement.least}:{placement.most}",
            "cpus_per_replica": placement.cpus,
        }


def watch() -> None:
    """Inside `serving`: block, and raise if the app goes away."""
    import ray
    from ray import serve

    from pipeline.cluster.deployment import SERVED_APP

    with suppress(ray.exceptions.RayError):
        while SERVED_APP in serve.status().applications:
            time.sleep(_WATCH_INTERVAL_S)
    raise InputError("the app was deleted, or its cluster has ended")
