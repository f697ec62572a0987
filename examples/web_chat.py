"""A chat back end for many users that survives restarts: `uvicorn examples.web_chat:app`. It has no login."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import PlainTextResponse, StreamingResponse

import kvactors as kv

Text = Annotated[str, Body(embed=True)]
OPTIONS = {"temperature": 0.7, "max_tokens": 128, "on_overflow": "drop_oldest"}


@asynccontextmanager
async def lifespan(app):
    model = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    async with kv.open_runtime(model, store=os.environ.get("STORE", "chats")) as app.state.rt:
        yield


app = FastAPI(lifespan=lifespan)
app.add_exception_handler(kv.InvalidRequest, lambda request, error: PlainTextResponse(str(error), 400))


async def stream(user, message):
    async def texts():
        async with (await app.state.rt.open(user, **OPTIONS)).stream(message) as turn:
            first = await anext(turn, kv.Delta("", []))
            yield ""
            yield first.text
            async for delta in turn:
                yield delta.text

    await anext(body := texts())  # Bad input raises here, while the status can still say so.
    return StreamingResponse(body, media_type="text/plain")


@app.post("/{user}/say")
async def say(user: str, text: Text):
    return await stream(user, kv.Generate(text))


@app.post("/{user}/edit/{index}")
async def edit(user: str, index: int, text: Text):
    return await stream(user, kv.Edit(index, text))


@app.post("/{user}/regenerate")
async def regenerate(user: str):
    return await stream(user, kv.Regenerate())


@app.get("/{user}")
async def history(user: str):
    chat = await app.state.rt.open(user, **OPTIONS)
    return [each | {"versions": len(chat.alternatives(index))} for index, each in enumerate(chat.history)]
