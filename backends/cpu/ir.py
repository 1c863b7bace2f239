"""An LLVM IR builder that uses Python's operators and loops.

`a * b + c` on Values emits instructions, and `for i in code.loop(...)` emits a loop around whatever
the Python body emits. It generates text, several times faster than `llvmlite.ir`.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from ..compiler.graph import DType

BOOL, BYTE, INT32, INT64 = map(np.dtype, ("bool", "uint8", "int32", "int64"))
UINT32 = np.dtype("uint32")
BFLOAT16 = np.dtype("V2")  # a placeholder, since NumPy has no bfloat16
POINTER = np.dtype(object)

# By the kind of the operands: float, signed, unsigned. Booleans count as unsigned.
INSTRUCTIONS = {
    "+": ("fadd contract", "add", "add"),
    "-": ("fsub contract", "sub", "sub"),
    "*": ("fmul contract", "mul", "mul"),
    "/": ("fdiv", "udiv", "udiv"),  # only non-negative indices are divided
    "%": ("frem", "urem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


@cache
def get_type_name(dtype: DType, lanes: int = 1) -> str:
    special = {"b1": "i1", "f4": "float", "f8": "double", "V2": "bfloat", "O": "ptr"}
    element = special.get(dtype.str[1:], f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _make_operator(symbol: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def emit(self: "Value", other: Any) -> "Value":
        return self.code.emit_binary(symbol, *((other, self) if swapped else (self, other)))

    return emit


@dataclass(eq=False, slots=True)
class Value:
    code: "FunctionBuilder"
    name: str
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _make_operator("+"), _make_operator("+", True)
    __sub__, __rsub__ = _make_operator("-"), _make_operator("-", True)
    __mul__, __rmul__ = _make_operator("*"), _make_operator("*", True)
    __truediv__ = __floordiv__ = _make_operator("/")
    __mod__ = _make_operator("%")
    __and__, __or__, __xor__ = _make_operator("&"), _make_operator("|"), _make_operator("^")
    __lshift__, __rshift__ = _make_operator("<<"), _make_operator(">>")
    __lt__, __gt__ = _make_operator("<"), _make_operator("<", True)
    __le__, __ge__ = _make_operator("<="), _make_operator("<=", True)
    equals, not_equals = _make_operator("=="), _make_operator("!=")

    def __str__(self) -> str:
        return f"{get_type_name(self.dtype, self.lanes)} {self.name}"

    def splat(self, lanes: int) -> "Value":
        """Broadcast a scalar to `lanes` lanes. A vector is returned unchanged."""
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.code, f"splat ({self})", self.dtype, lanes)
        vector = get_type_name(self.dtype, lanes)
        first = self.code.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Select lanes of this vector concatenated with `other`. One index gives a scalar."""
        if len(indices) == 1:
            return self.code.emit(f"extractelement {self}, i32 {indices[0]}", self.dtype)
        mask = self.code.constant(indices, INT32)
        instruction = f"shufflevector {self}, {other or self}, {mask}"
        return self.code.emit(instruction, self.dtype, len(indices))

    def convert(self, dtype: DType) -> "Value":
        """Convert as NumPy's `astype` does. An out-of-range float gives an arbitrary integer."""
        old, new = self.dtype, dtype
        if new == old:
            return self
        if new == BOOL:
            return self.not_equals(0)
        if old == BOOL and new.kind == "f":  # a select is faster than a conversion
            return self.code.select(self, self.code.constant(1, new), 0)
        if get_type_name(old) == get_type_name(new):
            return Value(self.code, self.name, new, self.lanes)
        sign, is_wider = "s" if old.kind == "i" else "u", new.itemsize > old.itemsize or old == BOOL
        if new.kind == "f":
            opcode = f"{sign}itofp" if old.kind != "f" else "fpext" if is_wider else "fptrunc"
        elif old.kind == "f":
            rounded = self._cast("fptosi" if new.kind == "i" else "fptoui", new, self.lanes)
            return self.code.emit(f"freeze {rounded}", new, self.lanes)
        else:
            opcode = "trunc" if not is_wider else "sext" if sign == "s" else "zext"
        return self._cast(opcode, new, self.lanes)

    def reinterpret(self, dtype: DType, lanes: int | None = None) -> "Value":
        return self._cast("bitcast", dtype, lanes or self.lanes)

    def _cast(self, opcode: str, dtype: DType, lanes: int) -> "Value":
        return self.code.emit(f"{opcode} {self} to {get_type_name(dtype, lanes)}", dtype, lanes)


type Index = Value | int  # an int64, possibly a compile-time constant


@dataclass(slots=True)
class Pointer:
    """A typed address. Offsets are in elements."""

    address: Value
    dtype: DType

    def __add__(self, offset: Index) -> "Pointer":
        if offset == 0:
            return self
        code = self.address.code
        offset = code.as_value(offset, INT64)
        text = f"getelementptr {get_type_name(self.storage_dtype)}, {self.address}, {offset}"
        return Pointer(code.emit(text, POINTER, offset.lanes), self.dtype)

    def load(self, lanes: int = 1) -> Value:
        loaded_type = get_type_name(self.storage_dtype, lanes)
        text = f"load {loaded_type}, {self.address}, align {self.dtype.itemsize}"
        return self.address.code.emit(text, self.storage_dtype, lanes).convert(self.dtype)

    def store(self, value: Value) -> None:
        stored = value.convert(self.storage_dtype)
        self.address.code.append(f"store {stored}, {self.address}, align {self.dtype.itemsize}")

    def load_acquire(self) -> Value:
        return self.address.code.emit(f"load atomic i64, {self.address} acquire, align 8", INT64)

    def store_release(self, value: int) -> None:
        self.address.code.append(f"store atomic i64 {value}, {self.address} release, align 8")

    def update_atomically(self, operation: str, operand: Index) -> Value:
        """Apply an `atomicrmw` operation to an int64, and return its old value."""
        code = self.address.code
        text = f"atomicrmw {operation} {self.address}, {code.as_value(operand)} acq_rel"
        return code.emit(text, INT64)

    def store_masked(self, value: Value, mask: Value) -> None:
        code, stored = self.address.code, value.convert(self.storage_dtype)
        name = f"llvm.masked.store.{mangle_type(stored)}.p0"
        code.call(name, stored, self.address, code.constant(1, INT32), mask)

    def gather(self, offsets: Value, use_intrinsic: bool) -> Value:
        """Load the element at each lane's offset."""
        code, lanes = self.address.code, offsets.lanes
        if lanes == 1:
            return (self + offsets).load()
        result = code.constant(0, self.dtype).splat(lanes)
        if use_intrinsic and self.dtype.itemsize >= 4:
            addresses, mask = (self + offsets).address, code.constant(True, BOOL).splat(lanes)
            name = f"llvm.masked.gather.{mangle_type(result)}.{mangle_type(addresses)}"
            arguments = [addresses, code.constant(1, INT32), mask, result]
            return code.call_value(name, arguments, self.dtype, lanes)
        for lane in range(lanes):
            element = (self + offsets.shuffle([lane])).load()
            result = code.emit(f"insertelement {result}, {element}, i32 {lane}", self.dtype, lanes)
        return result

    def prefetch(self, level: int = 1) -> None:
        """Prefetch this line into cache `level`. An invalid address does not fault."""
        code = self.address.code
        flags = (code.constant(flag, INT32) for flag in (0, 4 - level, 1))  # read, locality, data
        code.call("llvm.prefetch.p0", self.address, *flags)

    @property
    def storage_dtype(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial_value: Value) -> None:
        self._lanes = initial_value.lanes
        self._pointer = initial_value.code.alloca(initial_value.dtype, initial_value.lanes)
        self.set(initial_value)

    def get(self) -> Value:
        return self._pointer.load(self._lanes)

    def set(self, value: Value) -> None:
        self._pointer.store(value)


class Module:
    def __init__(self) -> None:
        self.symbols: dict[str, object] = {}  # declarations, data and functions, by name
        self.shared_functions: dict[object, str] = {}  # each one's name, by what identifies it

    def define_function(
        self,
        name: str,
        parameters: Sequence[DType],
        result_dtype: DType | None = None,
    ) -> "FunctionBuilder":
        self.symbols[name] = code = FunctionBuilder(self, name, parameters, result_dtype)
        return code

    def merge_duplicate(self, code: "FunctionBuilder") -> str:
        """Drop the finished function if an identical one exists. Return the name to call."""
        name = self.shared_functions.setdefault(str(code).replace(code.name, "", 1), code.name)
        if name != code.name:
            del self.symbols[code.name]
        return name

    def define_integers(self, name: str, integers: Sequence[int]) -> None:
        elements = ", ".join(f"i64 {integer}" for integer in integers)
        self.symbols[name] = f"@{name} = internal constant [{len(integers)} x i64] [{elements}]"

    @property
    def line_count(self) -> int:
        return sum(function.line_count for function in self._get_functions())

    def split(self, part_count: int) -> list[str]:
        """Return modules of about equal size, each of which declares the others' functions."""
        sizes, owners = [0] * part_count, {}
        for function in sorted(self._get_functions(), key=lambda each: -each.line_count):
            owners[function] = part = sizes.index(min(sizes))
            sizes[part] += function.line_count
        common = [symbol for symbol in self.symbols.values() if isinstance(symbol, str)]
        return [
            "\n".join(
                common + [str(f) if owners[f] == part else f"declare {f.prototype}" for f in owners]
            )
            for part in range(part_count)
        ]

    def __str__(self) -> str:
        return self.split(1)[0]

    def _get_functions(self) -> list["FunctionBuilder"]:
        return [symbol for symbol in self.symbols.values() if isinstance(symbol, FunctionBuilder)]


class FunctionBuilder:
    """Appends instructions to one function."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[DType],
        result_dtype: DType | None,
    ) -> None:
        self.module = module
        self.name = name
        self.arguments = [Value(self, f"%arg{i}", dtype) for i, dtype in enumerate(parameters)]
        signature = ", ".join(map(str, self.arguments))
        result_type = "void" if result_dtype is None else get_type_name(result_dtype)
        self.prototype = f"{result_type} @{name}({signature}) nounwind"
        self._head = [f"define {self.prototype} {{"]
        self.result: Value | None = None
        self._body: list[str] = []
        self._ids = count()

    def __str__(self) -> str:
        return "\n".join([*self._head, *self._body, f"ret {self.result or 'void'}", "}"])

    @property
    def line_count(self) -> int:
        return len(self._body)

    def append(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        name = f"%v{next(self._ids)}"
        self.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def alloca(self, dtype: DType, element_count: int) -> Pointer:
        name = f"%v{next(self._ids)}"
        self._head.append(f"{name} = alloca {get_type_name(dtype, element_count)}")
        return Pointer(Value(self, name, POINTER), dtype)

    def constant(self, literal: Any, dtype: DType) -> Value:
        """Return a scalar constant, or a vector constant if `literal` is a sequence."""
        if isinstance(literal, Sequence):
            lanes = ", ".join(str(self.constant(number, dtype)) for number in literal)
            return Value(self, f"<{lanes}>", dtype, len(literal))
        if dtype.kind == "f":  # LLVM spells both float types as the bits of a double
            return Value(self, "0x" + struct.pack(">d", dtype.type(literal)).hex(), dtype)
        return Value(self, str(int(literal)), dtype)

    def as_value(self, number: Any, dtype: DType = INT64) -> Value:
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def unify(self, *operands: Any, lanes: int = 1) -> list[Value]:
        """Convert numbers and Values to Values of one dtype and lane count."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else INT64
        lanes = max([lanes, *(value.lanes for value in values)])
        return [self.as_value(operand, dtype).splat(lanes) for operand in operands]

    def emit_binary(self, symbol: str, left: Any, right: Any) -> Value:
        if isinstance(left, Value) and (symbol, right) in (("+", 0), ("*", 1)):
            return left
        a, b = self.unify(left, right)
        instruction = INSTRUCTIONS[symbol]["fiub".index(a.dtype.kind) - (a.dtype == BOOL)]
        dtype = BOOL if "cmp" in instruction else a.dtype
        return self.emit(f"{instruction} {a}, {b.name}", dtype, a.lanes)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        a, b = self.unify(if_true, if_false, lanes=condition.lanes)
        return self.emit(f"select {condition.splat(a.lanes)}, {a}, {b}", a.dtype, a.lanes)

    def clamp_max(self, value: Any, limit: Any) -> Value:
        """Return min(value, limit). A `value` of NaN is preserved."""
        return self.select(self.emit_binary("<", limit, value), limit, value)

    def clamp_min(self, value: Any, limit: Any) -> Value:
        return self.select(self.emit_binary("<", value, limit), limit, value)

    def call_intrinsic(self, name: str, *operands: Any) -> Value:
        """Call llvm.`name`, whose operands and result share one type."""
        values = self.unify(*operands)
        x = values[0]
        return self.call_value(f"llvm.{name}.{mangle_type(x)}", values, x.dtype, x.lanes)

    def call_value(self, name: str, values: Sequence[Value], dtype: DType, lanes: int = 1) -> Value:
        return self.emit(self._call(name, values, get_type_name(dtype, lanes)), dtype, lanes)

    def call(self, name: str, *arguments: Any) -> None:
        self.append(self._call(name, [self.as_value(argument) for argument in arguments], "void"))

    def call_shared(self, emit_body: Callable[["FunctionBuilder"], None], *arguments: Any) -> None:
        """Call the function that `emit_body` defines. Equal callables share one definition."""
        names = self.module.shared_functions
        if emit_body not in names:
            prefix = getattr(emit_body, "__name__", type(emit_body).__name__)
            names[emit_body] = f"{prefix}{len(names)}"
            parameters = [self.as_value(argument).dtype for argument in arguments]
            emit_body(self.module.define_function(names[emit_body], parameters))
        self.call(names[emit_body], *arguments)

    def _call(self, name: str, values: Sequence[Value], return_type: str) -> str:
        types = ", ".join(get_type_name(value.dtype, value.lanes) for value in values)
        self.module.symbols.setdefault(name, f"declare {return_type} @{name}({types})")
        return f"call {return_type} @{name}({', '.join(map(str, values))})"

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        label = f"if{next(self._ids)}"
        self.append(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.append(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def emit_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = f"loop{next(self._ids)}"
        self.append(f"br label %{label}\n{label}:")
        self.append(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.append(f"br label %{label}\n{label}.end:")

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """Loop as `range` does. Constant bounds with at most one iteration emit no loop."""
        constant_bounds = [bound for bound in (start, stop, step) if isinstance(bound, int)]
        if len(constant_bounds) == 3 and len(range(*constant_bounds)) <= 1:
            yield from range(*constant_bounds)
            return
        index = Variable(self.as_value(start))
        with self.emit_while(lambda: index.get() < stop):
            yield index.get()
            index.set(index.get() + step)


def mangle_type(value: Value) -> str:
    """Return the suffix for the type of `value` in the name of an overloaded intrinsic."""
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    element = "p0" if value.dtype == POINTER else element
    return element if value.lanes == 1 else f"v{value.lanes}{element}"
