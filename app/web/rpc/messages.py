"""The message classes of inference.proto, built from its compiled descriptors.

Unlike a generated module, descriptors load in any release of protobuf. They go in a private pool,
because Triton's and KServe's clients register the same names in the default one.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from app.errors import MalformedRequestError

SERVICE_NAME = "inference.GRPCInferenceService"
_DESCRIPTOR_SET = descriptor_pb2.FileDescriptorSet.FromString(
    files(__package__).joinpath("inference.binpb").read_bytes()
)
_MESSAGE_CLASSES = message_factory.GetMessages(_DESCRIPTOR_SET.file)


def parse_request(method_name: str, body: bytes) -> Any:
    """Parse `body` as the request message of the method `method_name`.

    Raises
    ------
    MalformedRequestError
        If `body` is not such a message.
    """
    try:
        return _MESSAGE_CLASSES[f"inference.{method_name}Request"].FromString(body)
    except DecodeError:
        raise MalformedRequestError(
            f"the message is not a valid {method_name}Request; "
            "generate the client from the Open Inference Protocol's .proto file"
        ) from None


def serialize_response(method_name: str, **fields: Any) -> bytes:
    """Serialize the response message of the method `method_name`, with these `fields`."""
    return _MESSAGE_CLASSES[f"inference.{method_name}Response"](**fields).SerializeToString()
