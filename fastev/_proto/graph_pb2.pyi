from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GraphDef(_message.Message):
    __slots__ = ("node", "versions")
    class Shape(_message.Message):
        __slots__ = ("dim", "unknown_rank")
        class Dim(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIM_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[GraphDef.Shape.Dim]
        unknown_rank: bool
        def __init__(self, dim: _Optional[_Iterable[_Union[GraphDef.Shape.Dim, _Mapping]]] = ..., unknown_rank: bool = ...) -> None: ...
    class Shapes(_message.Message):
        __slots__ = ("shape",)
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        shape: _containers.RepeatedCompositeFieldContainer[GraphDef.Shape]
        def __init__(self, shape: _Optional[_Iterable[_Union[GraphDef.Shape, _Mapping]]] = ...) -> None: ...
    class Value(_message.Message):
        __slots__ = ("list", "s")
        LIST_FIELD_NUMBER: _ClassVar[int]
        S_FIELD_NUMBER: _ClassVar[int]
        list: GraphDef.Shapes
        s: bytes
        def __init__(self, list: _Optional[_Union[GraphDef.Shapes, _Mapping]] = ..., s: _Optional[bytes] = ...) -> None: ...
    class Attribute(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: GraphDef.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[GraphDef.Value, _Mapping]] = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ("name", "op", "input", "attr")
        NAME_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        INPUT_FIELD_NUMBER: _ClassVar[int]
        ATTR_FIELD_NUMBER: _ClassVar[int]
        name: str
        op: str
        input: _containers.RepeatedScalarFieldContainer[str]
        attr: _containers.RepeatedCompositeFieldContainer[GraphDef.Attribute]
        def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., input: _Optional[_Iterable[str]] = ..., attr: _Optional[_Iterable[_Union[GraphDef.Attribute, _Mapping]]] = ...) -> None: ...
    class Versions(_message.Message):
        __slots__ = ("producer",)
        PRODUCER_FIELD_NUMBER: _ClassVar[int]
        producer: int
        def __init__(self, producer: _Optional[int] = ...) -> None: ...
    NODE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    node: _containers.RepeatedCompositeFieldContainer[GraphDef.Node]
    versions: GraphDef.Versions
    def __init__(self, node: _Optional[_Iterable[_Union[GraphDef.Node, _Mapping]]] = ..., versions: _Optional[_Union[GraphDef.Versions, _Mapping]] = ...) -> None: ...
