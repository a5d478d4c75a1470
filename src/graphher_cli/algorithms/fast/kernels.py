"""The loops of the fast path, which LLVM compiles for this CPU in a tenth of a second.

A BLAS library first copies its operands into a layout that suits it, and leaves the bias and the ReLU to further
passes. In a small MLP that takes as long as the multiplications. These kernels read the operands where they lie, keep a
tile of sums in vector registers, and finish each tile before they store it. `steps.py` is their safe interface.

Each kernel takes an array of 64-bit integers. Those on matrices take their sizes, and then each matrix's address and
two strides in floats.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, product
from typing import Any, NamedTuple

from llvmlite import binding, ir

INDEX, FLOAT = ir.IntType(64), ir.FloatType()
# The sizes of tiles go by the lanes of a vector. A CPU with 8 has 16 registers, which hold 12 sums and their operands,
# and one with 16 is quickest with 16 sums. The smaller tiles take what is left.
TILE_HEIGHTS: dict[int, Any] = {8: {2: (6, 4, 1)}, 16: {4: (4, 1), 2: (8, 4, 1)}}  # by the vectors in a tile's width
PANEL_FLOATS = 2**13  # A tile is only as wide as keeps its columns of `right` within this, and so in the first cache.
DOT_HEIGHTS, DOT_WIDTHS = {8: (3, 1), 16: (2, 1)}, {8: (4, 1), 16: (8, 4, 1)}
MOVE_HEIGHTS = (4, 1)


class _Writer(ir.IRBuilder):
    """Writes one kernel, with loops and vectors of `lanes` floats."""

    def __init__(self, module: ir.Module, name: str, lanes: int) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), name)
        super().__init__(function.append_basic_block())
        self.lanes, self.vector = lanes, ir.VectorType(FLOAT, lanes)
        self.zeros = ir.Constant(self.vector, None)
        self._positions = count()

    def argument(self, kind: ir.Type = INDEX, skipped: Any = None) -> Any:
        """The next of the kernel's arguments, or the one that is `skipped` places further on."""
        position = self.add(INDEX(next(self._positions)), skipped or INDEX(0))
        return self.load(self.gep(self.function.args[0], [position], source_etype=INDEX), typ=kind)

    def matrix(self, wide: bool = False) -> Callable[[Any, Any], Any]:
        """The next three arguments, as a function from a row and a column to their address.

        The columns of a `wide` one are adjacent, which spares registers and multiplications.
        """
        start, down, across = self.argument(ir.PointerType()), self.argument(), self.argument()

        def address(row: Any, column: Any) -> Any:
            in_row = self.gep(start, [self.mul(row, down)], source_etype=FLOAT)
            return self.gep(in_row, [column if wide else self.mul(column, across)], source_etype=FLOAT)

        return address

    def variable(self, value: Any) -> Any:
        """A place that holds `value`, and that LLVM turns into a register."""
        with self.goto_entry_block():
            place = self.alloca(value.type)
        self.store(value, place)
        return place

    @contextmanager
    def loop(self, end: Any, step: int, counter: Any = None) -> Iterator[Any]:
        """Repeats the block while a whole `step` fits before `end`. A `counter` goes on where another loop left it."""
        counter = counter or self.variable(INDEX(0))
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        at = self.load(counter)
        following = self.add(at, INDEX(step))
        self.cbranch(self.icmp_signed("<=", following, end), body, after)
        self.position_at_end(body)
        yield at
        self.store(following, counter)
        self.branch(test)
        self.position_at_end(after)

    def tiles(self, end: Any, sizes: tuple[int, ...]) -> Iterator[list[Any]]:
        """Covers the indices up to `end` with a loop for each tile size, and gives a tile's indices."""
        counter = self.variable(INDEX(0))
        for size in sizes:
            with self.loop(end, size, counter) as first:
                yield [self.add(first, INDEX(offset)) for offset in range(size)]

    def elements(self, settings: int, tensors: int, counted: bool = False) -> Iterator[tuple[list[Any], list[Any]]]:
        """Loops over the elements of many tensors, and gives the settings in every lane and the elements' addresses.

        The arguments are the number of records, the address of the settings, and then the records. Each is a size, the
        addresses of `tensors` tensors of that size, and if it is `counted` that of a float.
        """
        records, first_setting = self.argument(), self.argument(ir.PointerType())
        numbers = [self.gep(first_setting, [INDEX(at)], source_etype=FLOAT) for at in range(settings)]
        with self.loop(records, 1) as record:
            skipped = self.mul(record, INDEX(1 + tensors + counted))
            size, done = self.argument(INDEX, skipped), self.variable(INDEX(0))
            starts = [self.argument(ir.PointerType(), skipped) for _ in range(tensors)]
            if counted:
                counter = self.argument(ir.PointerType(), skipped)
                self.store(self.fadd(self.load(counter, typ=FLOAT), FLOAT(1)), counter)
            for lanes in (self.lanes, 1):
                spread = [self.spread(number, lanes) for number in numbers]
                with self.loop(size, lanes, done) as at:
                    yield spread, [self.gep(start, [at], source_etype=FLOAT) for start in starts]

    def read(self, address: Any) -> Any:
        """The vector that starts at `address`."""
        return self.load(address, typ=self.vector, align=4)

    def spread(self, address: Any, lanes: int | None = None) -> Any:
        """The float at `address`, in every lane."""
        first = self.insert_element(self.zeros, self.load(address, typ=FLOAT), INDEX(0))
        return self.shuffle_vector(first, first, self._lanes([0] * (lanes or self.lanes)))

    def accumulate(self, sums: list[list[Any]], lefts: Iterator[Any], rights: list[Any]) -> None:
        """sums[i][j] += lefts[i] × rights[j]."""
        for row, left in zip(sums, lefts, strict=True):
            for total, right in zip(row, rights, strict=True):
                term = self.fmul(left, right, flags=["contract"])
                self.store(self.fadd(self.load(total), term, flags=["contract"]), total)

    def lane_sums(self, vectors: list[Any]) -> Any:
        """A vector with the sum of each one's lanes. Adding neighbours in a tree shares the work between them."""
        wanted = len(vectors)
        while len(vectors) > 1 or vectors[0].type.count > wanted:
            pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
            size = vectors[0].type.count * min(len(vectors), 2)
            halves = [self._lanes(list(range(first, size, 2))) for first in (0, 1)]
            vectors = [self.fadd(*(self.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
        return vectors[0]

    @staticmethod
    def _lanes(numbers: list[int]) -> Any:
        return ir.Constant(ir.VectorType(ir.IntType(32), len(numbers)), numbers)


def _write_product(code: _Writer, plain: bool = False) -> None:
    """out = max(left @ right + bias + addend, floor), and 0 where gate ≤ 0. Vectors run along the columns.

    The `plain` one, which most forward steps take, ignores the addend and the gate.
    """
    rows, depth, columns = (code.argument() for _ in range(3))
    left, right, bias, addend, floor, gate, out = map(code.matrix, (False, True, False, True, False, True, True))

    def write_tile(tile: list[Any], starts: list[Any]) -> None:
        biases = [code.spread(bias(i, INDEX(0))) for i in tile]
        sums = [
            [code.variable(own if plain else code.fadd(own, code.read(addend(i, j)))) for j in starts]
            for i, own in zip(tile, biases, strict=True)
        ]
        with code.loop(depth, 1) as k:
            code.accumulate(sums, (code.spread(left(i, k)) for i in tile), [code.read(right(k, j)) for j in starts])
        lowest = code.spread(floor(INDEX(0), INDEX(0)))
        for (row, i), (vector, j) in product(enumerate(tile), enumerate(starts)):
            value = code.load(sums[row][vector])
            value = code.select(code.fcmp_ordered("<", value, lowest), lowest, value)  # This keeps a NaN.
            shut = code.fcmp_ordered("<=", code.read(gate(i, j)), code.zeros)
            code.store(value if plain else code.select(shut, code.zeros, value), out(i, j), align=4)

    done, widths = code.variable(INDEX(0)), TILE_HEIGHTS[code.lanes]
    for vectors, heights in widths.items():
        too_wide = code.icmp_signed(">", depth, INDEX(PANEL_FLOATS // (vectors * code.lanes)))
        end = columns if vectors == min(widths) else code.select(too_wide, INDEX(0), columns)
        with code.loop(end, vectors * code.lanes, done) as first:
            starts = [code.add(first, INDEX(vector * code.lanes)) for vector in range(vectors)]
            for tile in code.tiles(rows, heights):
                write_tile(tile, starts)
    code.ret_void()


def _write_dots(code: _Writer) -> None:
    """out = left @ right.T. Vectors run along the rows of both, and their lanes are summed at the end."""
    rows, depth, columns = (code.argument() for _ in range(3))
    left, right, out = (code.matrix(wide=True) for _ in range(3))
    for across in code.tiles(columns, DOT_WIDTHS[code.lanes]):
        for down in code.tiles(rows, DOT_HEIGHTS[code.lanes]):
            sums = [[code.variable(code.zeros) for _ in down] for _ in across]
            with code.loop(depth, code.lanes) as k:
                code.accumulate(sums, (code.read(right(j, k)) for j in across), [code.read(left(i, k)) for i in down])
            for i, own in zip(down, zip(*sums, strict=True), strict=True):
                code.store(code.lane_sums([code.load(total) for total in own]), out(i, across[0]), align=4)
    code.ret_void()


def _write_move(code: _Writer) -> None:
    """out[:, targets[i]] += source[:, sources[i]] for each i below `count`, but not where gate ≤ 0."""
    rows, zero = code.argument(), INDEX(0)
    count, sources, targets, source, gate, out = (code.matrix() for _ in range(6))

    def integer(address: Any) -> Any:
        return code.sext(code.load(address, typ=ir.IntType(32)), INDEX)

    links = integer(count(zero, zero))
    for tile in code.tiles(rows, MOVE_HEIGHTS):
        with code.loop(links, 1) as link:
            start, end = integer(sources(zero, link)), integer(targets(zero, link))
            for row in tile:
                value, opening, total = (
                    code.load(at, typ=FLOAT) for at in (source(row, start), gate(row, end), out(row, end))
                )
                # Multiplying by 0 or 1 avoids a branch, which the CPU could not predict.
                value = code.fmul(value, code.uitofp(code.fcmp_unordered(">", opening, FLOAT(0)), FLOAT))
                code.store(code.fadd(total, value), out(row, end))
    code.ret_void()


def _write_quantile_huber(code: _Writer) -> None:
    """Each quantile's Huber loss, summed over the targets in its column, and the slope of that sum."""
    rows, count, columns = (code.argument() for _ in range(3))
    quantiles, levels, targets, losses, slopes = (code.matrix() for _ in range(5))
    one, minus_one, half = (ir.Constant(code.vector, [value] * code.lanes) for value in (1.0, -1.0, 0.5))
    with code.loop(columns, code.lanes) as j, code.loop(rows, 1) as i:
        quantile, level = code.read(quantiles(i, j)), code.spread(levels(i, INDEX(0)))
        loss, slope = code.variable(code.zeros), code.variable(code.zeros)
        with code.loop(count, 1) as k:
            error = code.fsub(quantile, code.read(targets(k, j)))
            clamped = code.select(code.fcmp_ordered(">", error, one), one, error)
            clamped = code.select(code.fcmp_ordered("<", error, minus_one), minus_one, clamped)
            weight = code.select(code.fcmp_ordered(">", error, code.zeros), code.fsub(one, level), level)
            factors = [code.fsub(error, code.fmul(half, clamped)), one]
            code.accumulate([[loss, slope]], iter([code.fmul(weight, clamped)]), factors)
        code.store(code.load(loss), losses(i, j), align=4)
        code.store(code.load(slope), slopes(i, j), align=4)
    code.ret_void()


def _write_adam(code: _Writer) -> None:
    """One step of Adam. Records hold weights, both moments, gradients and the count of steps, which goes up by 1."""
    for (mean_rate, decay, square_rate, step_size, eps), places in code.elements(settings=5, tensors=4, counted=True):
        weight, mean, square, grad = (code.load(place, typ=eps.type, align=4) for place in places)
        root = ir.Function(code.module, ir.FunctionType(eps.type, [eps.type]), f"llvm.sqrt.v{eps.type.count}f32")
        mean = code.fadd(mean, code.fmul(mean_rate, code.fsub(grad, mean)))
        # This is torch's order, in which a huge gradient overflows late and never gives ∞ - ∞.
        square = code.fadd(code.fmul(decay, square), code.fmul(code.fmul(square_rate, grad), grad))
        weight = code.fsub(weight, code.fdiv(code.fmul(step_size, mean), code.fadd(code.call(root, [square]), eps)))
        for value, place in zip((weight, mean, square), places, strict=False):
            code.store(value, place, align=4)
    code.ret_void()


def _write_lerp(code: _Writer) -> None:
    """target += share × (source - target). Records hold a target and its source."""
    for (share,), places in code.elements(settings=1, tensors=2):
        target, source = (code.load(place, typ=share.type, align=4) for place in places)
        moved = code.fadd(target, code.fmul(share, code.fsub(source, target)))
        whole = code.fcmp_ordered("==", share, ir.Constant(share.type, [1.0] * share.type.count))
        code.store(code.select(whole, source, moved), places[0], align=4)  # A share of 1 copies without rounding.
    code.ret_void()


def _write_series(code: _Writer) -> None:
    """Calls other kernels in turn. Its arguments are their number, and the addresses of each and of its arguments."""
    with code.loop(code.argument(), 1) as number:
        skipped = code.mul(number, INDEX(2))
        kernel = code.inttoptr(code.argument(INDEX, skipped), code.function.type)
        code.call(kernel, [code.argument(ir.PointerType(), skipped)])
    code.ret_void()


class Kernels(NamedTuple):
    """The compiled functions, and the engine that owns their code."""

    product: Callable[[Any], None]
    plain_product: Callable[[Any], None]
    dots: Callable[[Any], None]
    move: Callable[[Any], None]
    quantile_huber: Callable[[Any], None]
    adam: Callable[[Any], None]
    lerp: Callable[[Any], None]
    series: Callable[[Any], None]
    engine: Any


@functools.cache
def can_execute() -> bool:
    """Whether this process may run code that it has compiled. SELinux or systemd can forbid that."""
    try:
        binding.check_jit_execution()
    except OSError:
        return False
    return True


@functools.cache
def compiled(lanes: int | None = None) -> Kernels:
    """The kernels, with vectors of 8 or 16 floats. By default they have 16 if the CPU's registers do."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    source = ir.Module()
    writers: dict[str, Any] = {"plain_product": functools.partial(_write_product, plain=True)}
    writers |= {"product": _write_product, "dots": _write_dots, "move": _write_move, "adam": _write_adam}
    writers |= {"quantile_huber": _write_quantile_huber, "lerp": _write_lerp, "series": _write_series}
    for name, write in writers.items():
        write(_Writer(source, name, lanes or (16 if features.get("avx512f") else 8)))
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), features.flatten(), jit=True
    )
    module, passes = binding.parse_assembly(str(source)), binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # It moves the variables into registers.
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    return Kernels(engine=engine, **{name: signature(engine.get_function_address(name)) for name in writers})
