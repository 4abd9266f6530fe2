"""Reads AMDGPU code objects as the HSA runtime does. It shares no code with the package."""

import struct

import msgpack

#: `EF_AMDGPU_MACH`, from LLVM's AMDGPUUsage.
MACHINES = {
    0x3F: "gfx90a",
    0x41: "gfx1100",
    0x43: "gfx1150",
    0x44: "gfx1103",
    0x46: "gfx1101",
    0x47: "gfx1102",
    0x48: "gfx1200",
    0x4A: "gfx1151",
    0x4C: "gfx942",
    0x4E: "gfx1201",
    0x4F: "gfx950",
    0x55: "gfx1152",
    0x58: "gfx1153",
}
HEADER_BYTES = 64


def is_linked_for_hsa(image):
    kind, machine = struct.unpack_from("<HH", image, 16)
    return image[:4] == b"\x7fELF" and (image[7], kind, machine) == (64, 3, 224)


def target_of(image):
    return MACHINES[image[48]]


def sections(image):
    """The contents of each section, by name."""
    (table,) = struct.unpack_from("<Q", image, 40)
    size, count, names_index = struct.unpack_from("<HHH", image, 58)
    headers = [struct.unpack_from("<I20xQQ", image, table + i * size) for i in range(count)]
    names = image[headers[names_index][1] :]
    return {
        names[name:].partition(b"\0")[0].decode(): image[start : start + length]
        for name, start, length in headers
    }


def total_bytes(header):
    """From the header alone: the linker puts the section table last."""
    (table,) = struct.unpack_from("<Q", header, 40)
    size, count = struct.unpack_from("<HH", header, 58)
    return table + size * count


def kernels(image):
    """Each kernel's metadata, by name."""
    note = sections(image)[".note"]
    _, size, kind, owner = struct.unpack_from("<III8s", note)
    assert (kind, owner) == (32, b"AMDGPU\0\0") and len(note) < 20 + size + 4, "one note only"
    metadata = msgpack.unpackb(note[20 : 20 + size])
    return {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}
