"""OpenAI's and Anthropic's HTTP APIs on a runtime. Requests become conversations, which it schedules."""

from importlib.util import find_spec

if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
    raise ModuleNotFoundError('The server needs its extra: pip install ".[server]"', name=__name__)

from kvactors.server.app import create_app

__all__ = ["create_app"]
