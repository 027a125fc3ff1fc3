"""The HTTP routes. Every error has OpenAI's shape."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

import fastapi
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipeline.api import completions, profile
from pipeline.engine.request import Complete, Request, Result
from pipeline.errors import EngineStoppedError, InputError, RequestError
from pipeline.records.parsing import DECODER

MAX_BODY_BYTES = 8 << 20


def make_app(
    complete: Complete,
    check_health: Callable[[], None],
    model: str,
    endpoint: profile.EndpointProfile,
) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="codemill", openapi_url=None)

    async def while_connected(http: fastapi.Request, request: Request) -> Result:
        work = asyncio.ensure_future(complete(request))
        gone = asyncio.ensure_future(_disconnection(http))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            gone.cancel()

    @app.post("/v1/completions")
    async def openai_completion(http: fastapi.Request) -> JSONResponse:
        request = completions.read_body(await _read_json(http))
        return JSONResponse(completions.reply(request, await while_connected(http, request), model))

    @app.post("/")
    async def endpoint_completion(http: fastapi.Request) -> JSONResponse:
        request = endpoint.read_body(await _read_json(http))
        return JSONResponse(profile.reply(await while_connected(http, request)))

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        entry = {"id": model, "object": "model", "created": 0, "owned_by": "codemill"}
        return JSONResponse({"object": "list", "data": [entry]})

    @app.get("/health")
    async def health() -> JSONResponse:
        check_health()
        return JSONResponse({"status": "ok", "model": model})

    for kind in (HTTPException, InputError, ClientDisconnect):
        app.add_exception_handler(kind, _error_reply)
    return app


async def _read_json(http: fastapi.Request) -> Any:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    try:
        return DECODER.decode(body.decode(json.detect_encoding(body)))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


async def _disconnection(http: fastapi.Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _error_reply(http: fastapi.Request, error: Exception) -> fastapi.Response:
    message, headers = str(error), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestError | ClientDisconnect):
        status = 400
    else:
        status = 503 if isinstance(error, EngineStoppedError) else 500
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    # json.dumps escapes a lone surrogate that a message quotes, where JSONResponse would fail.
    return fastapi.Response(json.dumps(body), status, headers, "application/json")
