"""Our engine, bare and behind Serve. Each gives its seconds after loading and warming up."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.generate.work import Task, Work, spread
from pipeline.engine.loading import load_engine
from pipeline.engine.request import Options, Request
from pipeline.engine.settings import EngineSettings

_WARM_UP = Task("warm up", 3, 4)
_TIMEOUT_SECONDS = 3600


def settings_for(work: Work) -> EngineSettings:
    fields = {"model": str(work.model), "device": work.device, "dtype": work.dtype}
    batching = {"max_batch": work.max_batch, "batch_invariant": work.batch_invariant}
    return EngineSettings.model_validate(fields | batching)


def bare(work: Work) -> float:
    with load_engine(settings_for(work)) as engine:

        def generate(tasks: list[Task]) -> int:
            requests = [Request(task.prompt, Options.parse(work.fields(task))) for task in tasks]
            results = [future.result() for future in list(map(engine.submit, requests))]
            return sum(len(sample.tokens) for result in results for sample in result.samples)

        generate([_WARM_UP])
        started = time.perf_counter()
        assert generate(work.tasks) == work.useful_tokens
        return time.perf_counter() - started


def served(work: Work) -> float:
    """All the requests at once, each on a connection of its own."""
    import aiohttp

    async def generate(url: str, tasks: list[Task]) -> int:
        async def post(task: Task) -> int:
            async with session.post(
                url, json={"prompt": task.prompt, **work.fields(task)}
            ) as reply:
                return int((await reply.json())["usage"]["completion_tokens"])

        timeout, connector = aiohttp.ClientTimeout(_TIMEOUT_SECONDS), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            return sum(await asyncio.gather(*map(post, tasks)))

    with _serving(work) as url:
        asyncio.run(generate(url, [_WARM_UP]))
        started = time.perf_counter()
        assert asyncio.run(generate(url, work.tasks)) == work.useful_tokens
        return time.perf_counter() - started


def first_token_table(work: Work, loads: tuple[int, ...] = (1, 16)) -> str:
    """Each client streams one request after another. They all start at the same moment."""
    import httpx

    async def measure(url: str, tasks: list[Task], clients: int) -> list[float]:
        waits, pending = [], iter(tasks)

        async def client(http: httpx.AsyncClient) -> None:
            for task in pending:
                body = {"prompt": task.prompt, "stream": True, **work.fields(task)}
                started = time.perf_counter()
                async with http.stream("POST", url, json=body) as reply:
                    lines = reply.raise_for_status().aiter_lines()
                    times = [time.perf_counter() async for line in lines if line]
                waits.append(times[0] - started)

        async with httpx.AsyncClient(timeout=_TIMEOUT_SECONDS, trust_env=False) as http:
            await asyncio.gather(*(client(http) for _ in range(clients)))
        return waits

    lines = ["| Clients | Requests | First token: median, s | Worst, s |", "|---|---|---|---|"]
    with _serving(work) as url:
        asyncio.run(measure(url, [_WARM_UP], 1))
        left = work.tasks
        for clients in loads:
            tasks = spread(left, max(len(left) // (4 * clients), 1))
            left = [task for task in left if task not in tasks] or left  # Not from the cache.
            waits = asyncio.run(measure(url, tasks, clients))
            middle = statistics.median(waits)
            lines.append(f"| {clients} | {len(waits)} | {middle:.1f} | {max(waits):.1f} |")
    return "\n".join(lines)


@contextmanager
def _serving(work: Work) -> Iterator[str]:
    from benchmarks.machine import free_port
    from pipeline.cluster.connection import LOCAL
    from pipeline.cluster.serve import ServeSettings, serving

    with serving(ServeSettings(port=free_port(), engine=settings_for(work)), LOCAL) as summary:
        yield f"{summary['url']}/v1/completions"
