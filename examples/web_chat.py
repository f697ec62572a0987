"""A chat back end for many users that survives restarts: `uvicorn examples.web_chat:app`. It has no login."""

import os
from contextlib import asynccontextmanager

from fastapi import Body, FastAPI
from fastapi.responses import PlainTextResponse, StreamingResponse

import kvactors as kv

OPTIONS = {"temperature": 0.7, "max_tokens": 128, "on_overflow": "drop_oldest"}


@asynccontextmanager
async def lifespan(app):
    model = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    async with kv.open_runtime(model, store=os.environ.get("STORE", "chats")) as app.state.rt:
        yield


app = FastAPI(lifespan=lifespan)
app.add_exception_handler(kv.InvalidRequest, lambda request, error: PlainTextResponse(str(error), 400))


@app.post("/{user}")
async def send(user: str, text: str | None = Body(None, embed=True), edit: int | None = None):
    """Says `text`, or puts it in place of message number `edit`. Without `text` it regenerates."""
    message = kv.Regenerate() if text is None else kv.Generate(text) if edit is None else kv.Edit(edit, text)

    async def texts():
        async with (await app.state.rt.open(user, **OPTIONS)).stream(message) as turn:
            first = await anext(turn, kv.Delta("", []))
            yield ""
            yield first.text
            async for delta in turn:
                yield delta.text

    await anext(body := texts())  # Bad input raises here, while the status can still say so.
    return StreamingResponse(body, media_type="text/plain")


@app.get("/{user}")
async def history(user: str):
    chat = await app.state.rt.open(user, **OPTIONS)
    return [each | {"versions": len(chat.alternatives(index))} for index, each in enumerate(chat.history)]
