"""A user's code, for mypy and never run. `make lint` fails on any `type: ignore` here that is not needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, assert_type

import kvactors as kv
from kvactors.cluster import open_cluster

HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Move:
    steps: int


def price(good: str) -> float:
    return len(good)


def blocking(kind: type[Move], anything: type, schema: dict[str, object]) -> None:
    rt = kv.start("model", devices=["CPU", kv.Device("GPU")], store=Path(), trace={"steps"}, on_event=print)
    chat = rt.spawn("Be brief.", stop="\n", tools=[price, {"name": "f"}], logit_bias={40: 1})
    usual: kv.OptionKeywords = {"temperature": 1, "stop": ("a", "b")}

    assert_type(chat.generate("Hi", **usual).value, Any)
    assert_type(chat.generate("Hi", json_schema=schema).value, Any)
    assert_type(chat.generate("Hi", json_schema=anything).value, Any)
    assert_type(chat.generate("Hi", json_schema=kind).value, Move)
    assert_type(chat.generate("Hi", json_schema=list[Move]).value, list[Move])
    assert_type(chat.regenerate(json_schema=Move).value, Move)
    assert_type(chat.edit(0, "Ho", json_schema=Move), kv.Reply[Move] | None)
    assert_type(chat.sample(n=2, json_schema=Move)[0].value, Move)
    assert_type(chat.submit("Hi", json_schema=Move).result().value, Move)
    assert_type(chat.stream("Hi", json_schema=Move).reply.value, Move)
    assert_type(next(rt.map(["Hi"], json_schema=Move)).value, Move)
    assert_type(rt.complete(HI, response_format=Move).value, Move)
    assert_type(rt.complete(HI, stream=True, json_schema=Move), kv.BlockingTurn[Move])
    chat.generate(json_schema=Move | None)
    chat.generate(json_schema=Literal["a", "b"])
    chat.tell(kv.Generate("Hi", json_schema=Move, max_tokens=8))

    kv.start("model", kv_bugdet="1GiB")  # type: ignore[call-arg]
    kv.start("model", engine="pages")  # type: ignore[arg-type]
    rt.spawn(temprature=1)  # type: ignore[call-arg]
    rt.open("a", max_tokens="8")  # type: ignore[arg-type]
    rt.map(["Hi"], max_token=8)  # type: ignore[call-arg]
    rt.complete(HI, max_completion_token=8)  # type: ignore[call-overload]
    chat.generate("Hi", max_new_tokens=8)  # type: ignore[call-arg]
    chat.generate("Hi", on_overflow="drop")  # type: ignore[arg-type]
    chat.generate("Hi", json_schema=Move(1))  # type: ignore[arg-type]
    chat.generate("Hi", tools=price)  # type: ignore[arg-type]
    chat.stream("Hi", top_k=0.5)  # type: ignore[arg-type]
    chat.submit("Hi", sed=1)  # type: ignore[call-overload]
    chat.regenerate(sed=1)  # type: ignore[call-arg]
    chat.edit(0, "Ho", sed=1)  # type: ignore[call-arg]
    chat.sample(n=2, sed=1)  # type: ignore[call-arg]
    chat.set_options(stop=1)  # type: ignore[arg-type]
    kv.Generate("Hi", sed=1)  # type: ignore[call-arg]


async def awaited() -> None:
    async with kv.open_runtime("model", threads=2) as rt:
        chat = await rt.spawn(temperature=0.7)
        assert_type((await chat.generate("Hi", json_schema=Move)).value, Move)
        assert_type((await chat.submit("Hi", json_schema=Move)).value, Move)
        assert_type((await rt.complete(HI, json_schema=Move)).value, Move)
        async with await rt.complete(HI, stream=True, json_schema=Move) as turn:
            assert_type(turn.reply.value, Move)

        town = await rt.group([chat]).fork("law")
        assert_type((await town.generate("Hi", json_schema=Move))["a"].value, Move)
        assert_type(town["a"], kv.Conversation)

        await rt.spawn(temprature=1)  # type: ignore[call-arg]
        await rt.open("a", temprature=1)  # type: ignore[call-arg]
        await rt.complete(HI, top_logprobs="2")  # type: ignore[call-overload]
        rt.map(["Hi"], max_token=8)  # type: ignore[call-arg]
        await chat.generate("Hi", temperature="hot")  # type: ignore[arg-type]
        await chat.regenerate(sed=1)  # type: ignore[call-arg]
        await chat.edit(0, "Ho", sed=1)  # type: ignore[call-arg]
        await chat.sample(n=2, sed=1)  # type: ignore[call-arg]
        await chat.set_options(sed=1)  # type: ignore[call-arg]
        chat.stream("Hi", sed=1)  # type: ignore[call-arg]
    kv.open_runtime("model", thread=2)  # type: ignore[call-arg]
    open_cluster("model", workers=2, thread=2)  # type: ignore[call-arg]
    with kv.open_runtime("model"):  # type: ignore[attr-defined]
        pass
