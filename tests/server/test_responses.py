"""/v1/responses: its shapes, its forks, and what it keeps."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import kvactors as kv
from kvactors.server import response_store
from kvactors.store.database import Database
from tests.helpers import computed
from tests.server.support import HELLO, RESPONSES, refusal, serving, strictly
from tests.server.test_completions import Order

pytestmark = pytest.mark.server
WORDS = {"regex": "[a-z]{8}"}


def respond(live, input="Hello", **body):
    response = live.post(RESPONSES, input=input, **WORDS | body)
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def cached(response):
    return response.usage.input_tokens_details.cached_tokens


def exists(live, response, key="unused"):
    found = live.http.get(f"{RESPONSES}/{response.id}", headers={"authorization": f"Bearer {key}"})
    return found.status_code == 200


def test_a_response_is_the_runtimes_reply(live):
    expected = live.rt.complete([{"role": "system", "content": "Be brief."}, *HELLO], **WORDS)
    parts = [{"type": "input_text", "text": "Hello"}]
    for given in ("Hello", HELLO, [{"type": "message", "role": "user", "content": parts}]):
        made = respond(live, given, instructions="Be brief.", metadata={"a": "b"})
        assert (made.output_text, made.status, made.metadata) == (expected.text, "completed", {"a": "b"})
        assert made.usage.total_tokens == expected.usage.prompt_tokens + len(expected.tokens)


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (3, "incomplete")])
def test_a_stream_tells_each_step_in_order(live, limit, status):
    body = {"input": "Hello", "max_output_tokens": limit, "top_logprobs": 2, **WORDS}
    events = [strictly(ResponseStreamEvent, event) for event in live.events(RESPONSES, **body)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    last, whole = events[-1].response, respond(live, **body)
    assert (events[0].response.output, events[0].response.status) == ([], "in_progress")
    assert "".join(getattr(event, "delta", "") for event in events) == last.output_text == whole.output_text
    assert last.output[0].content == whole.output[0].content
    assert "".join(each.token for each in last.output[0].content[0].logprobs) == last.output_text
    assert live.client.responses.retrieve(last.id).to_dict() == last.to_dict()


def test_the_sdks_helpers_work(live):
    given = {"model": live.model, "input": "Hello", "text_format": Order}
    parsed = live.client.responses.parse(**given)
    assert isinstance(parsed.output_parsed, Order)
    with live.client.responses.stream(**given) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert snapshots[-1] == parsed.output_text


@pytest.mark.parametrize("engine", ["paged", "stateful"])
def test_reusing_an_id_is_a_fork_that_computes_nothing_twice(serve, engine):
    live = serve({"engine": engine})
    first = respond(live, "The cargo is salt. " * 4, instructions="Be brief.")
    for question in ("Where to?", "How much?", "By whom?"):
        before = computed(live.rt)
        later = respond(live, question, instructions="Be brief.", previous_response_id=first.id)
        assert cached(later) >= first.usage.total_tokens - 1
        assert computed(live.rt) - before == later.usage.total_tokens - cached(later) - 1
        chat = live.rt.get(later.id)
        assert [m["content"] for m in chat.messages[2:]] == [first.output_text, question, later.output_text]
        assert (chat.parent, later.previous_response_id) == (first.id, first.id)


def test_forks_at_once_are_independent(live):
    first = respond(live)
    with ThreadPoolExecutor(8) as pool:
        forks = list(pool.map(lambda n: respond(live, f"Way {n}", previous_response_id=first.id), range(8)))
    for n, fork in enumerate(forks):
        replayed = [*HELLO, *first.to_dict()["output"], {"role": "user", "content": f"Way {n}"}]
        assert live.rt.get(fork.id).messages[:-1] == live.rt.get(respond(live, replayed).id).messages[:-1]


def test_instructions_and_options_hold_for_one_response(live):
    def systems(response):
        return [m["content"] for m in live.rt.get(response.id).messages if m["role"] == "system"]

    given = [{"role": "system", "content": "Kept."}, *HELLO]
    first = respond(live, given, instructions="Old.", temperature=1, stop="zz")
    for new, expected in ((None, ["Kept."]), ("New.", ["New.", "Kept."]), ("Old.", ["Old.", "Kept."])):
        later = respond(live, instructions=new, previous_response_id=first.id)
        options = live.rt.get(later.id).options
        assert (systems(later), options.temperature, options.stop) == (expected, 0, [])
        assert systems(respond(live, previous_response_id=later.id)) == ["Kept."]


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("nothing", [None, []])
def test_without_input_a_new_reply_follows_the_previous_response_or_the_instructions(live, nothing, limit):
    first = respond(live, max_output_tokens=limit)
    later = respond(live, nothing, previous_response_id=first.id)
    said = [message["content"] for message in live.rt.get(later.id).messages]
    assert (said, len(later.output_text)) == (["Hello", first.output_text, later.output_text], 8)
    assert respond(live, nothing, instructions="Greet.").status == "completed"


def test_an_item_is_found_without_reading_its_response_again(live, monkeypatch):
    first = respond(live)
    monkeypatch.delattr(response_store, "_Document")
    respond(live, [*HELLO, {"id": first.output[0].id}], store=False)


def test_truncation_keeps_a_long_chain_within_bounds(hashed, serve):
    live = serve({"max_context": 128})
    last = respond(live)
    for _ in range(20):
        last = respond(live, "x" * 20, previous_response_id=last.id, truncation="auto", max_output_tokens=10)
    assert len(live.rt.get(last.id).history) < 10
    full = live.post(RESPONSES, input="x" * 100, previous_response_id=last.id)
    assert refusal(full, 400).code == "context_length_exceeded"
    assert len(live.rt.conversations) == 21


def test_a_deleted_response_is_gone_and_its_forks_stay(live):
    first = respond(live)
    second = respond(live, previous_response_id=first.id)
    live.client.responses.delete(first.id)
    assert live.rt.get(first.id) is None
    with pytest.raises(openai.NotFoundError):
        live.client.responses.delete(first.id)
    error = refusal(live.post(RESPONSES, input="Hello", previous_response_id=first.id), 404)
    assert error.param == "previous_response_id"
    assert cached(respond(live, previous_response_id=second.id)) >= second.usage.total_tokens - 1


def test_an_id_never_leads_to_the_programs_own_conversations(live):
    with live.rt.spawn("Private.", name="mine") as mine:
        refusal(live.post(RESPONSES, input="Hello", previous_response_id="mine"), 404)
        refusal(live.http.delete(f"{RESPONSES}/mine"), 404)
        assert not mine.closed


def test_without_store_nothing_is_kept(hashed, serve, tmp_path):
    live = serve({"store": tmp_path})
    first = respond(live)
    for previous in (None, first.id):
        assert not exists(live, respond(live, store=False, previous_response_id=previous))
    assert live.rt.stored() == [chat.name for chat in live.rt.conversations] == [first.id]


def test_the_oldest_of_the_key_with_most_goes_first(hashed, serve, tmp_path):
    live = serve({"store": tmp_path}, api_keys=["few", "many"], max_responses=3)
    given = {"model": live.model, "input": "Hello", "max_output_tokens": 1}
    few = live.client_for("few").responses.create(**given)
    with live.client_for("many") as client:
        many = [client.responses.create(**given) for _ in range(5)]
    assert exists(live, few, "few")
    assert [exists(live, each, "many") for each in many] == [False, False, False, True, True]
    assert live.rt.stored() == [few.id, many[3].id, many[4].id]


def test_large_responses_are_bounded_by_size(hashed, serve, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_BYTES", 250_000)
    live = serve()
    made = [respond(live, user="x" * 100_000) for _ in range(4)]
    assert [exists(live, each) for each in made] == [False, False, True, True]
    assert len(live.rt.conversations) == 2


def test_a_restart_finds_each_response_in_its_conversation(hashed, tiny, tmp_path):
    with kv.start(tiny, devices=["CPU"], store=tmp_path) as rt, serving(rt) as live:
        kept, erased = respond(live), respond(live)
        rt.spawn(name="mine", meta={"response": 1})
        rt.delete(erased.id)
        refusal(live.post(RESPONSES, input="Hello", previous_response_id=erased.id), 404)
    with kv.start(tiny, devices=["CPU"], store=tmp_path) as rt, serving(rt) as live:
        assert (live.client.responses.retrieve(kept.id).to_dict(), exists(live, erased)) == (
            kept.to_dict(),
            False,
        )
        later = respond(live, previous_response_id=kept.id)
        assert rt.stored() == [kept.id, "mine", later.id]


def test_a_released_servers_responses_are_retrieved_continued_and_referred_to(serve, tmp_path):
    released = Path(__file__).parents[1] / "core" / "store1-served"
    documents = [json.loads(path.read_bytes())["document"] for path in (released / "responses").iterdir()]
    live = serve({"store": shutil.copytree(released, tmp_path / "store")})
    assert len(documents) == live.metric("kvactors_responses") == 2
    for old in documents:
        assert live.http.get(f"{RESPONSES}/{old['id']}").json() == old
        later = respond(live, instructions="Be brief.", previous_response_id=old["id"])
        assert live.rt.get(later.id).messages[:-2] == live.rt.get(old["id"]).messages
        (item,) = old["output"]
        referring = respond(live, [*HELLO, {"type": "item_reference", "id": item["id"]}])
        assert live.rt.get(referring.id).messages[1]["content"] == item["content"][0]["text"]


def test_a_response_that_cannot_be_committed_fails_whole(hashed, serve, tmp_path, monkeypatch):
    def full_disk(*_):
        raise kv.StoreError(f"{tmp_path} is full.")

    live = serve({"store": tmp_path})
    monkeypatch.setattr(Database, "create", full_disk)
    assert str(tmp_path) not in refusal(live.post(RESPONSES, input="Hello", **WORDS), 500).message
    assert live.events(RESPONSES, input="Hello", **WORDS)[-1]["type"] == "response.failed"
    assert live.rt.stored() == []
    live.assert_nothing_left()
