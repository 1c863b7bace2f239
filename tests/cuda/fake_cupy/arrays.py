"""Device arrays. NumPy does the arithmetic, once the call has passed CuPy's rules."""

import inspect
import operator
import sys

import numpy as np

from tests.cuda.fake_cupy.host import Device, Memory, MemoryPointer, host

CUBLAS_FUNCTIONS = {"matmul", "dot", "tensordot"}
SYNCHRONIZING_FUNCTIONS = {"nonzero", "flatnonzero", "argwhere", "unique"}
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
OPERATORS += ["and", "or", "xor", "lshift", "rshift"]
METHODS = ["all", "any", "argmax", "max", "mean", "min", "std", "sum"]


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        assert strides is None and order == "C"
        if memptr is None:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            memptr = MemoryPointer(Memory(np.full(size, 0xFF, np.uint8)), 0)  # NaN, or -1
        self._memory = memptr.mem
        self._values = memptr.mem.values.view(dtype).reshape(shape)

    shape, dtype, ndim, size, nbytes, itemsize, flags = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags")
    )
    T = property(lambda self: _wrap_values(self._values.T, self._memory))
    mT = property(lambda self: _wrap_values(self._values.mT, self._memory))
    device = property(lambda self: Device(self._memory.device_id))

    @property
    def data(self):
        offset = self._values.ctypes.data - self._memory.values.ctypes.data
        pointer = MemoryPointer(self._memory, offset)
        pointer.ptr.nbytes, pointer.ptr.dtype = self.nbytes, self.dtype
        pointer.ptr.is_contiguous = self.flags.c_contiguous
        return pointer

    def get(self, stream=None, order="C", out=None, blocking=True):
        host.require_no_capture("a copy to the host")
        with self.device:
            host.access(self._memory)
            host.synchronize(host.stream_handle)
        host.events.append("read")
        return self._values.copy(order)

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same dtype can be set")
        if arr.shape != self.shape or not self.flags.c_contiguous:
            raise ValueError("Shape mismatch, or not contiguous")
        host.require_no_capture("a copy from the host")
        host.access(self._memory, is_write=True)
        host.events.append("upload")
        self._values[...] = arr

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if dtype == self.dtype and not copy:
            return self
        return compute(np.ndarray.astype, self, dtype, order)

    def copy(self, order="C"):
        host.require_no_capture("a copy")
        host.access(self._memory, any_device=True)
        return _wrap_values(self._values.copy(order))

    def fill(self, value):
        compute(np.ndarray.fill, self, value)
        host.access(self._memory, is_write=True)

    def reshape(self, *shape, order="C"):
        values = self._values.reshape(*shape, order=order)
        is_view = np.may_share_memory(values, self._values) or not values.size
        return _wrap_values(values, self._memory) if is_view else self.copy().reshape(*shape)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, ndarray | np.ndarray | list) for part in parts):
            as_view = parts if any(part is ... for part in parts) else (*parts, ...)
            return _wrap_values(self._values[as_view], self._memory)
        # Unlike an operand, an index may come from the host.
        parts = tuple(asarray(p) if isinstance(p, np.ndarray | list) else p for p in parts)
        if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
            host.events.append("read")  # of the mask's count
        return compute(operator.getitem, self, parts)

    def __setitem__(self, index, value):
        compute(operator.setitem, self, index, value)
        host.access(self._memory, is_write=True)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return compute(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        cupy_function = getattr(sys.modules["cupy"], func.__name__, None)
        return cupy_function(*args, **kwargs) if cupy_function else NotImplemented


def _wrap_values(values, memory=None):
    array = object.__new__(ndarray)
    array._values, array._memory = values, memory or Memory(values)
    return array


def compute(function, *args, **kwargs):
    """Call a NumPy function as if on the device."""
    name = function.__name__
    # The real one can capture its own kernels. Nothing here needs that, so it is refused too.
    host.require_no_capture(name, NotImplementedError)
    host.events += ["cublas"] * (name in CUBLAS_FUNCTIONS) + ["read"] * (
        name in SYNCHRONIZING_FUNCTIONS
    )
    operands = []

    def unwrap(value):
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(value, tuple | list):
            return type(value)(map(unwrap, value))
        if not isinstance(value, ndarray):
            return value
        host.access(value._memory)
        operands.append(value)
        return value._values

    def wrap(value):
        if isinstance(value, tuple):
            return tuple(map(wrap, value))
        if not isinstance(value, np.ndarray | np.generic):
            return value
        owners = [array._memory for array in operands if np.may_share_memory(array._values, value)]
        return _wrap_values(np.asarray(value), *owners[:1])

    with np.errstate(all="ignore"):
        return wrap(function(*unwrap(args), **{key: unwrap(v) for key, v in kwargs.items()}))


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if isinstance(obj, ndarray):
        fits = obj.device.id == host.device and (order != "C" or obj.flags.c_contiguous)
        moved = obj if fits and not copy else obj.copy(order)
        return moved.astype(obj.dtype if dtype is None else dtype, copy=False)
    values = np.array(obj, dtype, order=order)
    if values.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {values.dtype}")
    host.require_no_capture("a copy from the host")
    host.events.append("upload")
    return _wrap_values(values)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K")


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def restrict_signature(real, numpy_function):
    """NumPy's function, taking only the arguments that CuPy's takes."""
    try:
        signature = inspect.signature(real)
    except ValueError:  # a ufunc
        signature = inspect.signature(lambda *x, out=None, casting="same_kind", dtype=None: None)

    def function(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return compute(numpy_function, *args, **kwargs)

    if hasattr(real, "at"):
        function.at = lambda *args: compute(numpy_function.at, *args)
    return function


def _add_method(name, function, swapped=False):
    def method(*args, **kwargs):
        return compute(function, *(args[::-1] if swapped else args), **kwargs)

    setattr(ndarray, name, method)


for _name in OPERATORS:
    _add_method(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _add_method(f"__r{_name}__", getattr(operator, f"__{_name}__"), swapped=True)
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert"):
    _add_method(f"__{_name}__", getattr(operator, _name))
for _name in METHODS:
    _add_method(_name, getattr(np.ndarray, _name))
