"""Hosts, origins and API keys; and the app inside another."""

import fastapi
import httpx
import openai
import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

import kvactors as kv
from kvactors.server import create_app
from tests.server.support import CHAT, HELLO, TEXT, parse_events, refusal, serving

pytestmark = pytest.mark.server
KEYS = ["key-of-alice", "key-of-bob"]


def status(live, **headers):
    return live.http.get("/v1/models", headers=headers).status_code


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"])
def test_local_hosts_and_origins_are_taken(live, host):
    assert status(live, host=host) == status(live, origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "host",
    ["example.test", "localhost.example.test", "127.0.0.1.example.test:80", "a.test@localhost", "[", ""],
)
def test_foreign_hosts_and_origins_are_refused(live, host):
    assert refusal(live.http.get("/health", headers={"host": host}), 403).code == "host_not_allowed"
    for origin in (f"http://{host}", "null"):
        response = live.http.post(CHAT, json={"messages": HELLO}, headers={"origin": origin})
        assert refusal(response, 403).code == "origin_not_allowed"


def test_hosts_and_origins_can_be_allowed(live):
    with serving(live.rt, allowed_hosts=["LLM.test:80"], allowed_origins=["https://app.test/"]) as open_:
        assert [status(open_, host=host) for host in ("llm.test", "localhost", "other.test")] == [
            200,
            200,
            403,
        ]
        assert status(open_, host="llm.test", origin="https://llm.test") == 200
        assert [status(open_, origin=f"{scheme}://app.test") for scheme in ("https", "http")] == [200, 403]
        asking = {"origin": "https://app.test", "access-control-request-method": "POST"}
        assert (
            open_.http.options(CHAT, headers=asking).headers["access-control-allow-origin"]
            == asking["origin"]
        )
    with serving(live.rt, allowed_hosts="*") as any_host:
        assert (status(any_host, host="other.test"), status(any_host, origin="http://other.test")) == (
            200,
            403,
        )


def test_a_preflight_passes_exactly_where_its_request_would(live):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    local = {"origin": "http://localhost:3000"}
    for answer in (
        live.http.options(CHAT, headers=asking | local),
        live.http.get("/v1/nothing", headers=local),
    ):
        assert answer.headers["access-control-allow-origin"] == local["origin"]
    foreign = live.http.options(CHAT, headers=asking | {"origin": "https://app.test"})
    assert "--allow-origin" in refusal(foreign, 403).message
    assert "access-control-allow-origin" not in foreign.headers


def test_only_health_needs_no_key(live):
    with serving(live.rt, api_keys=KEYS) as locked:
        for given in ("Bearer", "Bearer key-of", f"Basic {KEYS[0]}", KEYS[0], "Bearer é".encode("latin-1")):
            assert status(locked, authorization=given) == 401
        assert status(locked, authorization=f"bearer {KEYS[1]}") == 200
        assert refusal(locked.http.get("/metrics"), 401).code == "invalid_api_key"
        assert locked.http.get("/health").status_code == 200
        with pytest.raises(openai.AuthenticationError):
            locked.client.responses.create(model=live.model, input="Hello")


@pytest.mark.parametrize("engine", ["paged", "stateful"])
def test_a_key_never_sees_anothers_cache_or_responses(serve, engine):
    live = serve({"engine": engine}, api_keys=KEYS)
    alice, bob = map(live.client_for, KEYS)
    secret = {"model": live.model, "input": "The secret is " * 5, "max_output_tokens": 2}

    def cached(client, **body):
        return client.responses.create(**secret, extra_body=body).usage.input_tokens_details.cached_tokens

    made = alice.responses.create(**secret)
    assert cached(bob, cache_salt=live.rt.get(made.id).options.cache_salt) == cached(bob) == 0
    assert (
        live.rt.complete([{"role": "user", "content": secret["input"]}], max_tokens=1).usage.cached_tokens
        == 0
    )
    assert cached(alice, cache_salt="a user of hers") == 0
    assert cached(alice, previous_response_id=made.id) > 0
    for reach in (
        bob.responses.retrieve,
        bob.responses.delete,
        lambda it: cached(bob, previous_response_id=it),
    ):
        with pytest.raises(openai.NotFoundError):
            reach(made.id)
    assert alice.responses.retrieve(made.id) == made


def test_completions_share_a_cache_within_a_key_only(live):
    def cached(key, path, **body):
        headers = {"authorization": f"Bearer {key}"}
        usage = locked.http.post(path, json=body | {"max_tokens": 1}, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with serving(live.rt, api_keys=KEYS) as locked:
        for path, body in ((CHAT, {"messages": HELLO, "n": 2}), (TEXT, {"prompt": "The secret"})):
            assert [cached(key, path, **body) for key in KEYS * 2] == [False, False, True, True]


@pytest.mark.parametrize(
    "arguments",
    [
        *({"api_keys": keys} for keys in ([], "", [""], ["two words"], [None], 5)),
        {"allowed_origins": ["app.test"]},
        {"max_requests": 0},
        {"max_body": "big"},
        {"client_timeout": -1},
    ],
    ids=str,
)
def test_bad_arguments_make_no_app(live, arguments):
    with pytest.raises(kv.InvalidRequest):
        create_app(live.rt, **arguments)


def in_fastapi(app):
    outer = fastapi.FastAPI()
    outer.mount("/llm", app)

    @outer.middleware("http")
    async def stamp(request, call_next):
        return await call_next(request)

    return outer


@pytest.mark.parametrize("wrap", [in_fastapi, lambda app: Starlette(routes=[Mount("/llm", app)])])
def test_it_can_be_mounted(live, wrap):
    with serving(live.rt.aio, wrap) as outer:
        assert outer.events(f"/llm{CHAT}", messages=HELLO, max_tokens=3)[-1] == "[DONE]"
        made = outer.post("/llm/v1/responses", input="Hello", max_output_tokens=2).json()
        assert outer.http.delete(f"/llm/v1/responses/{made['id']}").json()["deleted"]
        refusal(outer.http.get("/llm/v1/nothing"), 404)


def test_it_runs_on_trio(live):
    async def ask():
        transport = httpx.ASGITransport(create_app(live.rt))
        async with httpx.AsyncClient(transport=transport, base_url="http://app.test") as client:
            return await client.post(CHAT, json={"messages": HELLO, "max_tokens": 20, "stream": True})

    assert parse_events(trio.run(ask).text)[-1] == "[DONE]"
