from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HParamsPluginData(_message.Message):
    __slots__ = ("session_start_info", "session_end_info")
    class Value(_message.Message):
        __slots__ = ("number_value", "string_value", "bool_value")
        NUMBER_VALUE_FIELD_NUMBER: _ClassVar[int]
        STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
        BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
        number_value: float
        string_value: str
        bool_value: bool
        def __init__(self, number_value: _Optional[float] = ..., string_value: _Optional[str] = ..., bool_value: bool = ...) -> None: ...
    class Entry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: HParamsPluginData.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[HParamsPluginData.Value, _Mapping]] = ...) -> None: ...
    class SessionStart(_message.Message):
        __slots__ = ("hparams",)
        HPARAMS_FIELD_NUMBER: _ClassVar[int]
        hparams: _containers.RepeatedCompositeFieldContainer[HParamsPluginData.Entry]
        def __init__(self, hparams: _Optional[_Iterable[_Union[HParamsPluginData.Entry, _Mapping]]] = ...) -> None: ...
    class SessionEnd(_message.Message):
        __slots__ = ("status",)
        class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            UNKNOWN: _ClassVar[HParamsPluginData.SessionEnd.Status]
            SUCCESS: _ClassVar[HParamsPluginData.SessionEnd.Status]
        UNKNOWN: HParamsPluginData.SessionEnd.Status
        SUCCESS: HParamsPluginData.SessionEnd.Status
        STATUS_FIELD_NUMBER: _ClassVar[int]
        status: HParamsPluginData.SessionEnd.Status
        def __init__(self, status: _Optional[_Union[HParamsPluginData.SessionEnd.Status, str]] = ...) -> None: ...
    SESSION_START_INFO_FIELD_NUMBER: _ClassVar[int]
    SESSION_END_INFO_FIELD_NUMBER: _ClassVar[int]
    session_start_info: HParamsPluginData.SessionStart
    session_end_info: HParamsPluginData.SessionEnd
    def __init__(self, session_start_info: _Optional[_Union[HParamsPluginData.SessionStart, _Mapping]] = ..., session_end_info: _Optional[_Union[HParamsPluginData.SessionEnd, _Mapping]] = ...) -> None: ...

class PrCurvePluginData(_message.Message):
    __slots__ = ("num_thresholds",)
    NUM_THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
    num_thresholds: int
    def __init__(self, num_thresholds: _Optional[int] = ...) -> None: ...

class MeshPluginData(_message.Message):
    __slots__ = ("name", "content_type", "json_config", "shape", "components")
    class ContentType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNDEFINED: _ClassVar[MeshPluginData.ContentType]
        VERTEX: _ClassVar[MeshPluginData.ContentType]
        FACE: _ClassVar[MeshPluginData.ContentType]
        COLOR: _ClassVar[MeshPluginData.ContentType]
    UNDEFINED: MeshPluginData.ContentType
    VERTEX: MeshPluginData.ContentType
    FACE: MeshPluginData.ContentType
    COLOR: MeshPluginData.ContentType
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    JSON_CONFIG_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    content_type: MeshPluginData.ContentType
    json_config: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    components: int
    def __init__(self, name: _Optional[str] = ..., content_type: _Optional[_Union[MeshPluginData.ContentType, str]] = ..., json_config: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., components: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("category",)
    class Multiline(_message.Message):
        __slots__ = ("tag",)
        TAG_FIELD_NUMBER: _ClassVar[int]
        tag: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, tag: _Optional[_Iterable[str]] = ...) -> None: ...
    class Margin(_message.Message):
        __slots__ = ("series",)
        class Series(_message.Message):
            __slots__ = ("value", "lower", "upper")
            VALUE_FIELD_NUMBER: _ClassVar[int]
            LOWER_FIELD_NUMBER: _ClassVar[int]
            UPPER_FIELD_NUMBER: _ClassVar[int]
            value: str
            lower: str
            upper: str
            def __init__(self, value: _Optional[str] = ..., lower: _Optional[str] = ..., upper: _Optional[str] = ...) -> None: ...
        SERIES_FIELD_NUMBER: _ClassVar[int]
        series: _containers.RepeatedCompositeFieldContainer[Layout.Margin.Series]
        def __init__(self, series: _Optional[_Iterable[_Union[Layout.Margin.Series, _Mapping]]] = ...) -> None: ...
    class Chart(_message.Message):
        __slots__ = ("title", "multiline", "margin")
        TITLE_FIELD_NUMBER: _ClassVar[int]
        MULTILINE_FIELD_NUMBER: _ClassVar[int]
        MARGIN_FIELD_NUMBER: _ClassVar[int]
        title: str
        multiline: Layout.Multiline
        margin: Layout.Margin
        def __init__(self, title: _Optional[str] = ..., multiline: _Optional[_Union[Layout.Multiline, _Mapping]] = ..., margin: _Optional[_Union[Layout.Margin, _Mapping]] = ...) -> None: ...
    class Category(_message.Message):
        __slots__ = ("title", "chart")
        TITLE_FIELD_NUMBER: _ClassVar[int]
        CHART_FIELD_NUMBER: _ClassVar[int]
        title: str
        chart: _containers.RepeatedCompositeFieldContainer[Layout.Chart]
        def __init__(self, title: _Optional[str] = ..., chart: _Optional[_Iterable[_Union[Layout.Chart, _Mapping]]] = ...) -> None: ...
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    category: _containers.RepeatedCompositeFieldContainer[Layout.Category]
    def __init__(self, category: _Optional[_Iterable[_Union[Layout.Category, _Mapping]]] = ...) -> None: ...

class ProjectorConfig(_message.Message):
    __slots__ = ("model_checkpoint_path", "embeddings", "model_checkpoint_dir")
    class Sprite(_message.Message):
        __slots__ = ("image_path", "single_image_dim")
        IMAGE_PATH_FIELD_NUMBER: _ClassVar[int]
        SINGLE_IMAGE_DIM_FIELD_NUMBER: _ClassVar[int]
        image_path: str
        single_image_dim: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, image_path: _Optional[str] = ..., single_image_dim: _Optional[_Iterable[int]] = ...) -> None: ...
    class Embedding(_message.Message):
        __slots__ = ("tensor_name", "metadata_path", "bookmarks_path", "tensor_shape", "sprite", "tensor_path")
        TENSOR_NAME_FIELD_NUMBER: _ClassVar[int]
        METADATA_PATH_FIELD_NUMBER: _ClassVar[int]
        BOOKMARKS_PATH_FIELD_NUMBER: _ClassVar[int]
        TENSOR_SHAPE_FIELD_NUMBER: _ClassVar[int]
        SPRITE_FIELD_NUMBER: _ClassVar[int]
        TENSOR_PATH_FIELD_NUMBER: _ClassVar[int]
        tensor_name: str
        metadata_path: str
        bookmarks_path: str
        tensor_shape: _containers.RepeatedScalarFieldContainer[int]
        sprite: ProjectorConfig.Sprite
        tensor_path: str
        def __init__(self, tensor_name: _Optional[str] = ..., metadata_path: _Optional[str] = ..., bookmarks_path: _Optional[str] = ..., tensor_shape: _Optional[_Iterable[int]] = ..., sprite: _Optional[_Union[ProjectorConfig.Sprite, _Mapping]] = ..., tensor_path: _Optional[str] = ...) -> None: ...
    MODEL_CHECKPOINT_PATH_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    MODEL_CHECKPOINT_DIR_FIELD_NUMBER: _ClassVar[int]
    model_checkpoint_path: str
    embeddings: _containers.RepeatedCompositeFieldContainer[ProjectorConfig.Embedding]
    model_checkpoint_dir: str
    def __init__(self, model_checkpoint_path: _Optional[str] = ..., embeddings: _Optional[_Iterable[_Union[ProjectorConfig.Embedding, _Mapping]]] = ..., model_checkpoint_dir: _Optional[str] = ...) -> None: ...
