"""Stands in for the crc32c package on a machine that lacks it and can install nothing.

It is a few lines of C if there is a C compiler, and otherwise TensorBoard's Python, which is about
a hundred times slower. Either gives the package's checksums.
"""

import ctypes
import subprocess
import tempfile

SOURCE = b"""
#include <stddef.h>
#include <stdint.h>
static uint32_t table[256];
uint32_t update(uint32_t crc, const unsigned char *data, size_t size) {
    if (!table[255])
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t rest = byte;
            for (int bit = 0; bit < 8; bit++) rest = rest >> 1 ^ (rest & 1) * 0x82F63B78u;
            table[byte] = rest;
        }
    for (crc = ~crc; size--;) crc = crc >> 8 ^ table[(crc ^ *data++) & 255];
    return ~crc;
}
"""


def compiled():
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/crc32c.so"
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
        subprocess.run(command, input=SOURCE, check=True)
        function = ctypes.PyDLL(path).update
    function.restype = ctypes.c_uint32
    function.argtypes = ctypes.c_uint32, ctypes.c_char_p, ctypes.c_size_t
    return lambda value, data: function(value, data, len(data))


try:
    update, language = compiled(), "C"
except (OSError, subprocess.CalledProcessError):
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc_update

    update, language = crc_update, "Python"


def crc32c(data, value=0):
    return update(value, bytes(data))
