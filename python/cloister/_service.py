"""Calling models on an attested server."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from cloister import _native
from cloister._arrays import pack, unpack
from cloister._boxes import OVERLAP, THRESHOLD, Box, parse_boxes, thresholds
from cloister._errors import NetworkError, SimulationWarning
from cloister._metadata import Metadata, parse_metadata

if TYPE_CHECKING:
    from collections.abc import Sequence

    from cloister._arrays import Input, Inputs, Outputs, StrPath


def connect(
    url: str | Sequence[str],
    trust: StrPath = "trust.toml",
    *,
    identity: StrPath | None = None,
    credential: StrPath | None = None,
    service: str | None = None,
    timeout: float = 600.0,
) -> Service:
    """Attests the server at `url` against the trust file, and returns only if it passes.

    With several URLs, a call tries the next when one is unreachable, untrusted or overloaded.
    `identity` is the owner's identity and `credential` an invited client's token, if they are not
    beside the trust file. `service` accepts only that one of the trust file's services. `timeout`
    limits each request, in seconds.
    """
    return attest(url, trust, (identity, credential), service, timeout, _native.Cancellation())


def attest(
    url: str | Sequence[str],
    trust: StrPath,
    credentials: tuple[StrPath | None, StrPath | None],
    service: str | None,
    timeout: float,
    cancellation: _native.Cancellation,
) -> Service:
    urls = url.split(",") if isinstance(url, str) else list(url)
    native = _native.Service(urls, trust, credentials, service, timeout, cancellation)
    if native.simulated:
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=3)
    return Service(native)


class Service:
    """Attested connections, made by `connect`.

    It reconnects and attests again as needed, and before the server's certificate expires. Calls
    from several threads run at once, and release the GIL while they wait. A forked process makes
    connections of its own, at its first call.
    """

    def __init__(self, native: _native.Service) -> None:
        self._native: _native.Service | None = native
        self.id: str = native.id
        self.models: tuple[str, ...] = tuple(native.models)
        self.simulated: bool = native.simulated

    def metadata(self, model: str) -> Metadata:
        """Returns a model's inputs, outputs, labels and preprocessing."""
        return self._metadata(model, _native.Cancellation())

    def infer(self, model: str, inputs: Inputs, *, preprocess: StrPath | None = None) -> Outputs:
        """Returns the outputs by name, in graph order.

        Each input is an array, or the path of a .npy, .npz, JPEG or PNG file. A photo is prepared
        here, by the preset or file that `preprocess` names, or else as the model's metadata says.
        """
        return self._infer(model, inputs, preprocess, _native.Cancellation())

    def detect(
        self,
        model: str,
        image: Input,
        threshold: float = THRESHOLD,
        overlap: float = OVERLAP,
        *,
        preprocess: StrPath | None = None,
    ) -> list[Box]:
        """Returns the boxes that a YOLO model finds in one photo or array, as `Model.detect`."""
        return self._detect(model, image, (threshold, overlap), preprocess, _native.Cancellation())

    def close(self) -> None:
        """Closes the connection."""
        self._native = None

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cloister.Service {self.id}>"

    def _metadata(self, model: str, cancellation: _native.Cancellation) -> Metadata:
        return parse_metadata(self._open().metadata(model, cancellation))

    def _infer(
        self,
        model: str,
        inputs: Inputs,
        preprocess: StrPath | None,
        cancellation: _native.Cancellation,
    ) -> Outputs:
        return unpack(self._open().infer(model, pack(inputs), (None, preprocess), cancellation))

    def _detect(
        self,
        model: str,
        image: Input,
        limits: tuple[float, float],
        preprocess: StrPath | None,
        cancellation: _native.Cancellation,
    ) -> list[Box]:
        inputs = {info.name: image for info in self._metadata(model, cancellation).inputs[:1]}
        return parse_boxes(
            self._open().infer(model, pack(inputs), (thresholds(*limits), preprocess), cancellation)
        )

    def _open(self) -> _native.Service:
        if self._native is None:
            raise NetworkError("the connection was closed; call cloister.connect again")
        return self._native
