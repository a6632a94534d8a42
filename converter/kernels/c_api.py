"""The layout of onnxruntime's C API, from onnxruntime_c_api.h. Releases only append to it."""

import ctypes
from enum import IntEnum

API_VERSION = 16  # The first in which a kernel can return an error.
INVALID_ARGUMENT = 2  # an OrtErrorCode


class ApiFunction(IntEnum):
    """Indices into `OrtApi`, which is an array of function pointers."""

    CreateStatus = 0
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    GetTensorMutableData = 51
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetTensorTypeAndShape = 65
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseTensorTypeAndShapeInfo = 99
    KernelInfoGetConstantInput_tensor = 249


class OrtCustomOp(ctypes.Structure):
    """The description of an operator, with the fields of `API_VERSION`."""

    _fields_ = (
        ("version", ctypes.c_uint32),
        ("CreateKernel", ctypes.c_void_p),
        ("GetName", ctypes.c_void_p),
        ("GetExecutionProviderType", ctypes.c_void_p),
        ("GetInputType", ctypes.c_void_p),
        ("GetInputTypeCount", ctypes.c_void_p),
        ("GetOutputType", ctypes.c_void_p),
        ("GetOutputTypeCount", ctypes.c_void_p),
        ("KernelCompute", ctypes.c_void_p),
        ("KernelDestroy", ctypes.c_void_p),
        ("GetInputCharacteristic", ctypes.c_void_p),
        ("GetOutputCharacteristic", ctypes.c_void_p),
        ("GetInputMemoryType", ctypes.c_void_p),
        ("GetVariadicInputMinArity", ctypes.c_void_p),
        ("GetVariadicInputHomogeneity", ctypes.c_void_p),
        ("GetVariadicOutputMinArity", ctypes.c_void_p),
        ("GetVariadicOutputHomogeneity", ctypes.c_void_p),
        ("CreateKernelV2", ctypes.c_void_p),
        ("KernelComputeV2", ctypes.c_void_p),
    )
