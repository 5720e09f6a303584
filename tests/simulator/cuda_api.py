"""The CUDA driver API through ctypes, for a real GPU or for the simulator."""

import ctypes as c

import numpy as np

UINT8, UINT16, FLOAT32, TFLOAT32 = 0, 1, 7, 11  # CUtensorMapDataType
_MAX_DYNAMIC_SHARED = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALISATION = 4, 6


class DriverError(Exception):
    pass


class _Attribute(c.Structure):
    _fields_ = (("id", c.c_uint64), ("value", c.c_uint * 16))


class _LaunchConfig(c.Structure):
    _fields_ = (
        ("grid", c.c_uint * 3),
        ("block", c.c_uint * 3),
        ("shared", c.c_uint),
        ("stream", c.c_void_p),
        ("attributes", c.POINTER(_Attribute)),
        ("count", c.c_uint),
    )


def _pointer(array):
    return array.ctypes.data_as(c.c_void_p)


def _array(dtype, values):
    return _pointer(np.array([*values, 0], dtype))


def _triple(extent):
    return (*np.atleast_1d(extent).tolist(), 1, 1)[:3]


class Memory:
    """A copy of an array on the device."""

    def __init__(self, driver, array):
        self._driver, self._like = driver, np.ascontiguousarray(array)
        self._handle, self._bytes = c.c_uint64(), c.c_size_t(self._like.nbytes)
        driver.call("cuMemAlloc", c.byref(self._handle), self._bytes)
        driver.call("cuMemcpyHtoD", self._handle, _pointer(self._like), self._bytes)
        self.address = self._handle.value

    def read(self):
        result = np.empty_like(self._like)
        self._driver.call("cuMemcpyDtoH", _pointer(result), self._handle, self._bytes)
        return result

    def __del__(self):
        self._driver.function("cuMemFree")(self._handle)


class Driver:
    def __init__(self, get_proc_address, explain=str):
        self._get_proc_address, self._explain = get_proc_address, explain
        self._kernels = {}
        context = c.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", c.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    @classmethod
    def gpu(cls):
        return cls(c.CDLL("libcuda.so.1").cuGetProcAddress_v2)

    @classmethod
    def simulator(cls):
        from jaxconv._native import simulator

        return cls(c.CFUNCTYPE(c.c_int)(simulator.entry_point()), simulator.take_fault)

    def function(self, name):
        address = c.c_void_p()
        self._get_proc_address(name.encode(), c.byref(address), 12000, c.c_uint64(0), None)
        return c.CFUNCTYPE(c.c_int)(address.value)

    def call(self, name, *arguments):
        if code := self.function(name)(*arguments):
            raise DriverError(self._explain() or f"{name} returned {code}")

    def describe(self):
        name, version = c.create_string_buffer(100), c.c_int()
        self.call("cuDeviceGetName", name, len(name), 0)
        self.call("cuDriverGetVersion", c.byref(version))
        return f"{name.value.decode()}, driver API {version.value}"

    def upload(self, array):
        return Memory(self, array)

    def kernel(self, ptx, name):
        if (ptx, name) not in self._kernels:
            module, function = c.c_void_p(), c.c_void_p()
            self.call("cuModuleLoadData", c.byref(module), ptx.encode())
            self.call("cuModuleGetFunction", c.byref(function), module, name.encode())
            self._kernels[ptx, name] = function
        return self._kernels[ptx, name]

    def launch(
        self, ptx, *arguments, name="test", grid=1, block=32, shared=0, cluster=1, overlap=False
    ):
        """Arguments are Memory, or NumPy values that are passed by value."""
        function = self.kernel(ptx, name)
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
        attributes = [(_CLUSTER_DIMENSION, _triple(cluster))] * (_triple(cluster) != (1, 1, 1))
        attributes += [(_PROGRAMMATIC_SERIALISATION, (1,))] * overlap
        listed = (_Attribute * 2)(*attributes)
        config = _LaunchConfig(_triple(grid), _triple(block), shared, None, listed, len(attributes))
        values = [np.array(np.uint64(a.address) if isinstance(a, Memory) else a) for a in arguments]
        pointers = _array(np.uint64, [value.ctypes.data for value in values])
        self.call("cuLaunchKernelEx", c.byref(config), function, pointers, None)
        self.call("cuCtxSynchronize")

    def tensor_map(
        self,
        address,
        sizes,
        box,
        *,
        strides=None,
        steps=None,
        corners=None,
        swizzle=0,
        dtype=UINT16,
    ):
        """Innermost axis first. With `corners` it is im2col, and `box` is (channels, pixels)."""
        if strides is None:
            strides = np.cumprod(sizes[:-1]) * {UINT8: 1, UINT16: 2}.get(dtype, 4)
        room = np.zeros(256, np.uint8)
        result = room[-room.ctypes.data % 128 :][:128]
        tensor = dtype, len(sizes), c.c_uint64(address), _array("u8", sizes), _array("u8", strides)
        mode = (0, 32, 64, 128).index(swizzle)
        options = _array("u4", steps or [1] * len(sizes)), 0, mode, 0, 0
        if corners:
            name, shape = "Im2col", (_array("i4", corners[0]), _array("i4", corners[1]), *box)
        else:
            name, shape = "Tiled", (_array("u4", box),)
        self.call(f"cuTensorMapEncode{name}", _pointer(result), *tensor, *shape, *options)
        return result
