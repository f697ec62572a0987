"""The command `kvactors serve`."""

import asyncio
import logging
import os
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from kvactors.api.runtime import Runtime, open_runtime
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import flags
from kvactors.cli.common import console, printable
from kvactors.errors import InvalidRequest
from kvactors.settings import parse_size

KEYS_VARIABLE = "KVACTORS_API_KEYS"
logger = logging.getLogger("kvactors.server")


@flags.grouped(settings=flags.server_runtime)
def serve(
    model: flags.ModelArgument = flags.DEFAULT_MODEL,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 is all of them.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help=f"A key that clients must send; repeatable. {KEYS_VARIABLE} keeps keys out of ps."),
    ] = None,
    name: Annotated[list[str] | None, typer.Option(help="Another name for the model; repeatable.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A Host header to take; repeatable.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web origin whose pages may call the server; repeatable.")
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="Replies running or queued; then 429.")] = 1024,
    max_body: Annotated[str, typer.Option(help="The largest request; then 413.")] = "4MiB",
    max_responses: Annotated[int, typer.Option(min=1, help="How many responses are kept.")] = 4096,
    client_timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds that a client may stall.")
    ] = 30,
    drain_timeout: Annotated[
        float, typer.Option(min=0, max=86400, help="Seconds to finish replies at exit.")
    ] = 25,
    log_requests: Annotated[bool, typer.Option("--log-requests", help="Log each request.")] = False,
    ray: Annotated[bool, typer.Option("--ray", help="Run the model on Ray workers.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="With --ray: how many. Default: 2.")] = None,
    address: Annotated[str | None, typer.Option(help="With --ray: a cluster. Default: a local one.")] = None,
    *,
    settings: SettingKeywords,
) -> None:
    """Serve a model through OpenAI's and Anthropic's HTTP APIs."""
    try:
        from kvactors.server import access, create_app, serving
    except ModuleNotFoundError as error:
        raise InvalidRequest(str(error)) from None

    # Mistakes are found now, and not after a download.
    access.ApiKeys(keys := _keys(api_key))
    access.Sites(allow_host, allow_origin or ())
    parse_size(max_body, 0)
    if not ray and (workers or address):
        raise InvalidRequest("--workers and --address need --ray.")
    runtime: AbstractAsyncContextManager[Runtime]
    if ray:
        from kvactors.cluster import open_cluster

        runtime = open_cluster(model, workers=workers or 2, address=address, **settings)
    else:
        runtime = open_runtime(model, **settings)
    if log_requests:
        logger.setLevel(logging.INFO)

    async def run() -> None:
        async with runtime as rt:
            app = create_app(
                rt,
                keys,
                model_names=[*(name or ()), rt.model, model],
                allowed_hosts=allow_host or (None if local else "*"),
                allowed_origins=allow_origin or (),
                max_requests=max_requests,
                max_body=max_body,
                max_responses=max_responses,
                client_timeout=client_timeout,
            )
            server = serving.Server(app, rt, client_timeout=client_timeout, drain_timeout=drain_timeout)
            with server.handling_signals():
                url = serving.listen(socket)
                console.print(
                    printable(f"Serving {rt.model} on {', '.join(rt.devices)} at {url}/v1"), soft_wrap=True
                )
                await server.serve([socket])
                await rt.close()  # Inside the block, no second signal can interrupt the writing of KV.

    with serving.bind(host, port) as socket:
        local = access.is_loopback(socket.getsockname()[0])
        if not local and keys is None:
            logger.warning("There is no API key, so anyone who can reach %s can use the model.", host)
        asyncio.run(run())


def _keys(given: list[str] | None) -> list[str] | None:
    """Returns the keys, and removes their variable so that no child process has it."""
    variable = os.environ.pop(KEYS_VARIABLE, None)
    if variable is None and not given:
        return None
    return [*(given or ()), *(variable or "").replace(",", " ").split()]
