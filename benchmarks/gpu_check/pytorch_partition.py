"""Times PyTorch's matrix products in green contexts, and writes [[SMs, teraflops], ...]."""

import ctypes
import json
import sys
import time

NOT_STARTED = 127

try:
    import torch
except ImportError:
    sys.exit(NOT_STARTED)
if torch.version.cuda is None:
    sys.exit(NOT_STARTED)

SM_RESOURCE = DEFAULT_STREAM = NON_BLOCKING = 1
driver = ctypes.CDLL("libcuda.so.1")


class Resource(ctypes.Structure):
    """CUdevResource, of cuda.h."""

    _fields_ = [
        ("head", ctypes.c_uint64 * 12),
        ("sm_count", ctypes.c_uint),
        ("rest", ctypes.c_uint * 11),
    ]


def call(name: str, *arguments: object) -> None:
    if error := getattr(driver, name)(*arguments):
        sys.exit(f"{name} failed with {error}")


def green_stream(least_sms: int) -> tuple[torch.cuda.Stream, int]:
    """A stream on at least that many SMs, and how many it has."""
    ref = ctypes.byref
    device, whole, part = ctypes.c_int(), Resource(), Resource()
    description, context, stream = (ctypes.c_void_p() for _ in range(3))
    call("cuDeviceGet", ref(device), 0)
    call("cuDeviceGetDevResource", device, ref(whole), SM_RESOURCE)
    groups = ctypes.c_uint(1)
    call("cuDevSmResourceSplitByCount", ref(part), ref(groups), ref(whole), None, 0, least_sms)
    call("cuDevResourceGenerateDesc", ref(description), ref(part), 1)
    call("cuGreenCtxCreate", ref(context), description, device, DEFAULT_STREAM)
    call("cuGreenCtxStreamCreate", ref(stream), context, NON_BLOCKING, 0)
    return torch.cuda.ExternalStream(stream.value), part.sm_count


def teraflops(stream: torch.cuda.Stream, matrix: torch.Tensor, result: torch.Tensor) -> float:
    with torch.cuda.stream(stream):
        for count in (3, 40):  # The first round warms up.
            start = time.perf_counter()
            for _ in range(count):
                torch.mm(matrix, matrix, out=result)
            stream.synchronize()
    return count * 2 * len(matrix) ** 3 / (time.perf_counter() - start) / 1e12


def main() -> None:
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    result = torch.empty_like(matrix)
    torch.cuda.synchronize()
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    streams = [(torch.cuda.Stream(), sms), green_stream(sms // 32 * 8), green_stream(sms // 16 * 8)]
    speeds = [[count, teraflops(stream, matrix, result)] for stream, count in streams]
    with open(sys.argv[1], "w") as file:
        json.dump(speeds, file)


main()
