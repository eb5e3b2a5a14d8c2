"""The messages of `enfilade.proto`.

They are built from `enfilade.binpb`, its compiled form, which unlike generated Python loads in any release of protobuf.
After a change to the `.proto`, run this in its folder:

    python -m grpc_tools.protoc -I. --descriptor_set_out=enfilade.binpb enfilade.proto
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]

(FILE,) = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "enfilade.binpb").read_bytes()).file
# A pool of its own, so that a program can also hold stubs that it generated from the same file.
_FILE = descriptor_pool.DescriptorPool().AddSerializedFile(FILE.SerializeToString())
SERVICE = _FILE.services_by_name["Enfilade"]


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_FILE.message_types_by_name[name])


Sampling = message_class("Sampling")
GenerateRequest = message_class("GenerateRequest")
ChatRequest = message_class("ChatRequest")
Piece = message_class("Piece")
StatusRequest = message_class("StatusRequest")
StatusResponse = message_class("StatusResponse")


def to_plain(value: Any) -> Any:
    """A message as dicts and lists. Protobuf's own JSON would leave out absent messages, and quote 64-bit numbers."""
    if hasattr(value, "DESCRIPTOR"):
        return {field.name: to_plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    return value if isinstance(value, str | int | float) else [to_plain(each) for each in value]
