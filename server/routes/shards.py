"""The routes of a shard server, which only a router calls."""

from fastapi import Request
from fastapi.responses import JSONResponse

from ...cluster.messages import REQUEST_TYPES, ShardRequest
from ...messages import decode_message, encode_message
from ..replicas import PROTOCOL_VERSION, SHARDS_PATH
from ..responses import BinaryResponse
from ..schemas.native import BinaryBody
from ..shard_registry import ShardRegistry
from .base import LONG_RUNNING, SEARCH, WRITE, create_router

_POOLS = dict.fromkeys(("neighbors", "scan", "verify", "settle", "optimize", "tune"), LONG_RUNNING)
_POOLS["search"] = SEARCH

router = create_router("shards", SHARDS_PATH)


def _add_request_route(request_type: type[ShardRequest]) -> None:
    workload = (WRITE if request_type.is_write else {}) | _POOLS.get(request_type.name, {})

    @router.post(f"/{{name}}/{request_type.name}", openapi_extra=workload)
    def handle_request(request: Request, name: str, message: BinaryBody) -> BinaryResponse:
        shard = request.app.state.catalog.get_shard(name)
        response = decode_message(message, request_type).run_on_shard(shard)
        return BinaryResponse(encode_message(response, request_type.response_type))


for _request_type in REQUEST_TYPES.values():
    _add_request_route(_request_type)


@router.get("")
async def list_shards(request: Request, in_use: str = "") -> JSONResponse:
    """The health check. It renews the leases on the comma-separated generations in `in_use`.

    It runs on the event loop, so that a server whose thread pools are busy still passes.
    """
    registry: ShardRegistry = request.app.state.catalog
    registry.renew_leases(in_use.split(","))
    names = registry.list_names() if registry.is_warm else []
    state = {"protocol": PROTOCOL_VERSION, "names": names, "read_only": registry.settings.read_only}
    return JSONResponse(state | {"corrupt_names": registry.list_corrupt_names()})
