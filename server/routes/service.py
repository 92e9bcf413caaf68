"""Routes for the version, health probes and metrics, and for the web console's static files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from .base import create_router

DIALECT_VERSION = "1.21.0"
_CONSOLE_ASSETS = {path.name: path for path in (Path(__file__).parents[1] / "console").glob("*.*")}
_CONSOLE_HEADERS = {"content-security-policy": "default-src 'self'; frame-ancestors 'none'"}

router = create_router("service")
console_router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_version(request: Request) -> JSONResponse:
    """`version` is that of the Qdrant dialect, because clients compare it with their own."""
    return JSONResponse({"title": f"spann {request.app.version}", "version": DIALECT_VERSION})


@router.get("/healthz")
@router.get("/livez")
async def check_liveness() -> PlainTextResponse:
    return PlainTextResponse("ok")


@router.get("/readyz")
async def check_readiness(request: Request) -> PlainTextResponse:
    """Fails with 503 during the warm-up, and on a router while a shard has no live replica."""
    if await run_in_threadpool(request.app.state.catalog.is_ready):
        return PlainTextResponse("ok")
    return PlainTextResponse("not ready; if this lasts, the log says why", 503)


@router.get("/metrics")
def get_metrics(request: Request) -> PlainTextResponse:
    exposition = generate_latest(request.app.state.metrics.registry)
    return PlainTextResponse(exposition, media_type=CONTENT_TYPE_LATEST)


@console_router.get("/dashboard")
@console_router.get("/dashboard/{file}")
async def get_console_asset(file: str = "index.html") -> FileResponse:
    if file not in _CONSOLE_ASSETS:
        raise HTTPException(404)
    return FileResponse(_CONSOLE_ASSETS[file], headers=_CONSOLE_HEADERS)


@console_router.get("/docs")
async def get_api_reference() -> FileResponse:
    """FastAPI's own page is not used, because it loads assets from a CDN."""
    return await get_console_asset("docs.html")
