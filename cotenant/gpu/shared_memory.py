"""Device memory that passes between processes as a file descriptor."""

from typing import Any

from cotenant.gpu.device import Gpu
from cotenant.gpu.driver import call, cu

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _page() -> tuple[Any, int]:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _DESCRIPTOR
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = 0
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return properties, call(cu.cuMemGetAllocationGranularity, properties, minimum)


def create_page() -> int:
    """Allocate one uninitialised page, with no context. It lives while a descriptor or mapping does."""
    properties, size_bytes = _page()
    handle = call(cu.cuMemCreate, size_bytes, properties, 0)
    try:
        return int(call(cu.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))
    finally:
        call(cu.cuMemRelease, handle)


def map_page(gpu: Gpu, descriptor: int, *, writable: bool) -> int:
    """Map a page from `create_page` until ``gpu`` closes, and return its address."""
    _, size_bytes = _page()
    handle = gpu.own(call(cu.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR), cu.cuMemRelease)
    address = gpu.own(call(cu.cuMemAddressReserve, size_bytes, 0, 0, 0), cu.cuMemAddressFree, size_bytes)
    call(cu.cuMemMap, address, size_bytes, 0, handle, 0)
    gpu.own(address, cu.cuMemUnmap, size_bytes)
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = 0
    flags = cu.CUmemAccess_flags
    access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    call(cu.cuMemSetAccess, address, size_bytes, [access], 1)
    return int(address)
