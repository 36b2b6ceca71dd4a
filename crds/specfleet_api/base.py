"""The base class and the field types that the resource's sections share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from specfleet_api.settings import MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, MAX_RANKS, MAX_STAGES, MIN_NUM_BATCHED_TOKENS


def cel_rules(*rules: tuple[str, str]) -> dict[str, Any]:
    """Schema keywords that make the API server enforce CEL expressions, each given with its error message."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


POSITIVE_DURATION = cel_rules(("duration(self) > duration('0s')", "must be longer than zero"))
NOT_NEGATIVE = cel_rules(("type(self) == string || self >= 0", "must not be negative"))

# These names become command-line arguments. The patterns exclude `$(NAME)`, which Kubernetes would expand, and a
# leading `-`, which would be read as a flag.
_HUB_NAME_OR_PATH = "[A-Za-z0-9_/][A-Za-z0-9_./+=-]*"
_S3_URL = "s3://[a-z0-9][a-z0-9.-]+(/[A-Za-z0-9_./+=:-]*)?"
_OCI_URL = "oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9][a-z0-9._/-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?"
MODEL_NAME_PATTERN = f"^({_HUB_NAME_OR_PATH}|{_S3_URL}|{_OCI_URL})$"
# The API server checks it with a CEL rule, which can carry a message. A `pattern` would only quote the expression.
MODEL_NAME_RULE = (
    f"self.matches('{MODEL_NAME_PATTERN}')",
    "must be a Hugging Face hub name such as owner/model, a path in a mounted volume such as /models/chat, "
    "s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG, written with letters, digits and _ . / + = - only",
)
ModelName = Annotated[
    str,
    Field(max_length=512, pattern=MODEL_NAME_PATTERN),
    WithJsonSchema({"type": "string", "maxLength": 512, **cel_rules(MODEL_NAME_RULE)}),
]
ServedName = Annotated[str, Field(max_length=253, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./:@+-]*$")]
HubCommit = Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./:-]*$")]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]

# A URL may hold no credentials, which belong in a Secret, and no `$`, which Kubernetes would expand in an argument.
_IPV6 = "(H:){7}H|(H(:H){0,5})?::(H(:H){0,5})?".replace("H", "[0-9A-Fa-f]{1,4}")
_HOST = rf"([A-Za-z0-9]([-.A-Za-z0-9]*[A-Za-z0-9.])?|\[({_IPV6})\])"
_PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"  # 1 to 65535.
HttpUrl = Annotated[str, Field(max_length=512, pattern=rf"^https?://{_HOST}(:{_PORT})?(/[-A-Za-z0-9._~/]*)?$")]

GpuCount = Annotated[int, Field(ge=0, le=MAX_RANKS)]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]
StageCount = Annotated[int, Field(ge=1, le=MAX_STAGES)]
SeqCount = Annotated[int, Field(ge=1, le=MAX_NUM_SEQS)]
BatchedTokenCount = Annotated[int, Field(ge=MIN_NUM_BATCHED_TOKENS, le=MAX_NUM_BATCHED_TOKENS)]
TOKENS_COVER_SEQS = (
    "!has(self.maxNumSeqs) || !has(self.maxNumBatchedTokens) || self.maxNumBatchedTokens >= self.maxNumSeqs",
    "maxNumBatchedTokens must be at least maxNumSeqs, since each sequence takes a token in every step",
)
INT8_SETS_ACTIVATIONS = (
    "self.?weights.orValue('') != 'int8' || !has(self.activations)",
    "int8 weights come with int8 activations: leave activations out",
)

# A quantity has no type in the schema, because Kubernetes' int-or-string would refuse `cpu: 0.5`, which a pod accepts.
UNTYPED: dict[str, Any] = {"x-kubernetes-preserve-unknown-fields": True}
QUANTITY_PATTERN = r"^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$"
Quantity = Annotated[Any, WithJsonSchema(UNTYPED | {"pattern": QUANTITY_PATTERN})]


class ApiModel(BaseModel):
    # Fields are stored in camel case. The string under a field is its description in the CRD.
    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        protected_namespaces=(),
        defer_build=True,  # A command uses few of the models, and building them all would slow its start.
    )


def parsed_default(value: Any, **constraints: Any) -> Any:
    """A default that is written as a user would write it, such as "60s" or {}, and is parsed in the same way."""
    return Field(default=value, validate_default=True, **constraints)


class SecretRef(ApiModel):
    name: ObjectName
    """The name of a Secret in the resource's namespace."""


class SecretKeyRef(SecretRef):
    key: str = Field(max_length=253, pattern=r"^[-._A-Za-z0-9]+$")
    """The key in that Secret that holds the value."""


class ResourceRequirements(ApiModel):
    requests: dict[str, Quantity] = {}
    """The resources to request, as in a container."""
    limits: dict[str, Quantity] = {}
    """The resource limits, as in a container."""
