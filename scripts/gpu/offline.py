"""cuDNN's own plans with no GPU, from a description of one."""

import json
from typing import Any

from collage.errors import first_line
from collage.runtime.cuda.api import Gpu
from collage.runtime.cuda.plans import NO_PLAN, Description
from collage.runtime.externals import cudnn_graph

from .results import DECLINED, OK

# cuDNN's own record of a device, from NVIDIA's published figures for the H100 SXM.
_H100 = {
    "deviceName": "H100", "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
    "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "smCountOrigin": 0,
    "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "warpSize": 32, "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "l2CacheSize": 52428800,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
    "totalGlobalMem": 85899345920, "memoryBusWidth": 5120,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
}  # fmt: skip


def plan(descriptions: list[Description], gpu: Gpu) -> tuple[str, str]:
    """A worker's job: plan a module's cuDNN graphs for an H100 that has this GPU's architecture."""
    details = [f"built for {gpu.arch}"]
    for description in descriptions:
        try:
            graph, _ = cudnn_graph.build(description, **_described(gpu))
            if _needs_a_driver(description):
                details.append("its cuDNN graph is valid, and only a driver can plan it")
            elif name := next(cudnn_graph.plans(graph, description), None):
                details.append(f"cuDNN plans {name}")
            else:
                return DECLINED, f"cuDNN {NO_PLAN}"
        except Exception as error:
            if not cudnn_graph.is_refusal(error):
                raise
            return DECLINED, f"cuDNN {NO_PLAN}: {first_line(error, 160)}"
    return OK, "; ".join(details)


def _needs_a_driver(description: Description) -> bool:
    """Whether cuDNN would compile a kernel for it, as it does for all but a few fusions."""
    if description["kind"] != "conv":
        return description["kind"] == "attention" or bool(description["epilogue"])
    steps = description["epilogue"]
    return any(name not in ("residual", "bias", "relu") or settings for name, settings in steps)


def _described(gpu: Gpu) -> dict[str, Any]:
    version = 10 * gpu.capability[0] + gpu.capability[1]
    record = json.dumps(_H100 | {"deviceVer": 10 * version})
    properties = cudnn_graph.library().create_device_properties(record)
    return {"device_property": properties, "sm_version": version}
