from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PoolUpdate(_message.Message):
    __slots__ = ("tokenizer", "progress", "closed", "challenge", "proof")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    tokenizer: str
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    closed: _containers.RepeatedScalarFieldContainer[int]
    challenge: bytes
    proof: bytes
    def __init__(self, tokenizer: _Optional[str] = ..., progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., closed: _Optional[_Iterable[int]] = ..., challenge: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("id", "tokens", "ahead", "opening")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    id: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    ahead: int
    opening: Opening
    def __init__(self, id: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., ahead: _Optional[int] = ..., opening: _Optional[_Union[Opening, _Mapping]] = ...) -> None: ...

class Opening(_message.Message):
    __slots__ = ("tenant", "limit", "temperature", "top_p", "seed", "choice", "top_k", "min_p")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    tenant: bytes
    limit: int
    temperature: float
    top_p: float
    seed: int
    choice: int
    top_k: int
    min_p: float
    def __init__(self, tenant: _Optional[bytes] = ..., limit: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ...) -> None: ...

class PoolReply(_message.Message):
    __slots__ = ("context", "guesses", "proof")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    GUESSES_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    context: int
    guesses: _containers.RepeatedCompositeFieldContainer[Guesses]
    proof: bytes
    def __init__(self, context: _Optional[int] = ..., guesses: _Optional[_Iterable[_Union[Guesses, _Mapping]]] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Guesses(_message.Message):
    __slots__ = ("id", "basis", "tokens", "confidences")
    ID_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    id: int
    basis: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    confidences: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., basis: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., confidences: _Optional[_Iterable[float]] = ...) -> None: ...
