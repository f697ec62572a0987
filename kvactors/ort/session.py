"""A session with ONNX Runtime's shape, on one conversation."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from numpy.typing import NDArray

from kvactors._base.sequences import common_prefix
from kvactors._base.threads import run_blocking
from kvactors._base.validation import refuse_unknown
from kvactors.api import onnx_facts
from kvactors.api.blocking import BlockingRuntime, WatchedExit, close_after_block, start
from kvactors.api.onnx_facts import PAST, TOKEN_INPUTS, NodeArg
from kvactors.api.runtime import Runtime
from kvactors.api.stream import close_when_dropped
from kvactors.errors import InvalidRequest
from kvactors.ort import probe
from kvactors.ort.feed import Feed
from kvactors.ort.options import SessionOptions, check_run_options, session_settings
from kvactors.ort.providers import Providers
from kvactors.ort.stand_ins import stand_ins
from kvactors.settings import Device, Settings

Positions = Literal["all", "last"]


class InferenceSession:
    """One sequence, whose KV cache grows with each `run`. Any thread may use it."""

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        path_or_bytes: Any = None,
        logits: Positions | None = None,
        **settings: Any,
    ) -> None:
        """`model` is an ONNX file or its bytes, whatever `kvactors.start` takes, or a runtime to share.

        It needs no tokenizer. `path_or_bytes` is ONNX Runtime's name for it. `logits` says which positions
        get them: "all", unless the provider option `enable_causallm` makes it "last".
        """
        if (model is None) == (path_or_bytes is None):
            raise InvalidRequest("Give one model: the path of an ONNX file, a folder or a hub id.")
        model = path_or_bytes if model is None else model
        self._options = SessionOptions() if sess_options is None else sess_options
        self._providers = Providers(providers, provider_options)
        self._logits = _positions(logits, "last" if self._providers.causal else "all")
        implied = session_settings(self._options) | self._providers.settings
        if shared := isinstance(model, Runtime | BlockingRuntime):
            _check_shared(model.aio, implied | settings)
        runtime: Runtime = (model if shared else _start(model, _merged(implied, settings))).aio
        try:
            if hasattr(self._options, "add_initializer"):
                probe.refuse_initializers(self._options, onnx_facts.weight_names(runtime))
            self._signature = onnx_facts.signature(runtime)
            self._chat = run_blocking(runtime.spawn(temporary=True))
        except BaseException:
            if not shared:
                run_blocking(runtime.close())
            raise
        self._lock = threading.Lock()
        self._last_run: list[int] = []
        """The tokens as the last run left them. A rewind since then has only dropped some."""
        self._feeds_back = False
        self._owned = self._chat if shared else runtime
        close_when_dropped(self, self._chat)  # Code written for ONNX Runtime never closes a session.

    def get_inputs(self) -> list[NodeArg]:
        return [arg._replace(shape=list(arg.shape)) for arg in self._signature.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [arg._replace(shape=list(arg.shape)) for arg in self._signature.outputs]

    def get_providers(self) -> list[str]:
        return list(self._providers.options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.options.items()}

    def get_session_options(self) -> Any:
        return self._options

    def disable_fallback(self) -> None:
        """Does nothing, as a session never turns to another provider."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        logits: Positions | None = None,
    ) -> list[NDArray[Any]]:
        """Appends `input_ids`, of shape [1, n]. The logits are [1, n or 1, vocabulary]."""
        check_run_options(run_options)
        positions, names = _positions(logits, self._logits), self._output_names(output_names)
        feed = Feed(input_feed)
        if pasts := [arg.name for arg in self._signature.inputs if PAST.fullmatch(arg.name)]:
            refuse_unknown(input_feed.keys() - {*pasts, *TOKEN_INPUTS}, pasts, "input")
        with self._lock:
            held = self._chat.tokens
            before = self._tokens_before(feed, held)
            try:
                self._change(held, before)
                rows = run_blocking(self._chat.feed(feed.tokens, logits=positions))
            except InvalidRequest:
                self._change(self._chat.tokens, held)
                raise
            self._last_run = after = before + feed.tokens
            self._feeds_back |= bool(feed.past)
        presents = [arg for arg in self._signature.outputs if arg.name != "logits" and arg.name in names]
        values = stand_ins(presents, after) if presents else {}
        values["logits"] = rows.reshape(1, -1, rows.shape[-1])
        return [values[name] for name in names]

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Applies "kvcache_rewind", the number of tokens to keep, and "ep.dynamic.workload_type"."""
        with self._lock:
            run_blocking(self._chat.set_ep_dynamic_options(options))

    def close(self) -> None:
        """Frees the KV cache, and the model unless the runtime is shared. It can be repeated."""
        run_blocking(self._owned.close())

    def __enter__(self) -> Self:
        if isinstance(self._owned, Runtime):
            close_after_block(self, self._owned)
        return self

    @WatchedExit
    def __exit__(self, *exception: object) -> None:
        self.close()

    def _output_names(self, given: Sequence[str] | None) -> list[str]:
        if not isinstance(given, list | tuple | None):
            raise InvalidRequest(f"output_names is None or a list such as ['logits'], not {given!r:.80}.")
        known = [arg.name for arg in self._signature.outputs]
        refuse_unknown(given or (), known, "output")
        return list(given or known)

    def _tokens_before(self, feed: Feed, held: list[int]) -> list[int]:
        """Returns the tokens that the feed follows.

        Loops are of two kinds. One leaves the KV to the provider, and feeds an empty past every time.
        The other feeds `present` back, and an empty past starts anew. The mask and positions tell which.
        """
        if feed.past is None or (not feed.past and self._providers.causal):
            readings = [held]
        elif feed.past:
            # The last `present` is out of date if dynamic options have rewound the cache since.
            readings = [held, feed.past] if feed.past == self._last_run else [feed.past]
        elif feed.counts or not held or self._takes_counts():
            readings = [held, []]
        elif self._feeds_back:
            readings = [[]]
        else:
            raise InvalidRequest(
                f"The past is empty, and the feed does not tell whether it follows the {len(held)} tokens in "
                "the KV cache. If it does, set the provider option enable_causallm. "
                'If not, set kvcache_rewind to "0".'
            )
        for tokens in readings:
            if feed.mismatch(len(tokens)) is None:
                return tokens
        raise InvalidRequest(feed.mismatch(len(readings[0])))

    def _takes_counts(self) -> bool:
        """Whether the graph takes a mask or positions, so that a loop for plain ONNX Runtime feeds them."""
        return any(arg.name in ("attention_mask", "position_ids") for arg in self._signature.inputs)

    def _change(self, held: list[int], wanted: list[int]) -> None:
        kept = common_prefix(held, wanted)
        if kept < len(held):
            run_blocking(self._chat.rewind(to=kept))
        if kept < len(wanted):
            run_blocking(self._chat.feed(wanted[kept:], logits=None))


def _positions(given: Positions | None, default: Positions) -> Positions:
    if given not in (None, "all", "last"):
        raise InvalidRequest(f"logits is 'all' or 'last', not {given!r:.40}.")
    return given or default


def _merged(implied: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Joins the `given` settings to those that ONNX Runtime's arguments imply. They must agree."""
    ours, theirs = Settings.parse(given), Settings.parse(implied)
    for name in implied.keys() & given.keys():
        value = getattr(ours, name)
        if name == "devices" and value:
            value = [Device(device) if isinstance(device, str) else device for device in value]
        if value != getattr(theirs, name):
            raise InvalidRequest(
                f"{name}= differs from what the providers or sess_options ask for. Give one."
            )
    return implied | given


def _check_shared(runtime: Runtime, settings: dict[str, Any]) -> None:
    if settings.get("devices") == [Device(label) for label in runtime.devices]:
        del settings["devices"]
    if settings:
        raise InvalidRequest(f"A running runtime takes no further settings: {', '.join(settings)}.")


def _start(source: Any, arguments: dict[str, Any]) -> BlockingRuntime:
    model = onnx_facts.load(source, Settings.parse(arguments))
    if model.onnx is not None:
        # As in ONNX Runtime, the default is the CPU, which then rounds nothing.
        arguments = {"devices": ["CPU"], "kernels": "stock"} | arguments
        devices = Settings.parse(arguments).devices or ()
        if {(each if isinstance(each, str) else each.name).upper() for each in devices} == {"CPU"}:
            arguments.setdefault("kv_precision", "f32")
    return start(model, **arguments)
