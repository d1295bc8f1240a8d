"""Every threshold that trades one way of computing against another. None changes a result, beyond rounding.

They were chosen on x86-64 cores with AVX2, 32 KiB of first cache and 512 KiB of second. Two units recur:

- *Cost* is the vector instructions for one element. An addition costs 1.
- *Work* is the instructions on 16 bytes for a whole step. A core does one or two in a cycle.
"""

import platform
import sys

# On macOS, a thread that Python did not start has 512 KiB of stack. A task's scratch, the blocks of a product and a
# workspace may all be on it at once.
SMALL_STACKS = platform.machine().lower() in ("arm64", "aarch64") or sys.platform == "darwin"

# The costs of ops

HEAVY = 16  # a transcendental function
LIBM = 8 * HEAVY  # a function that is called lane by lane
SLOW = 16 * HEAVY  # one of SciPy's special functions
LOOKUP_COST = 8  # a load or store at a looked-up address
INDEX_COST = 4  # checking an index, or a gather apart from its load
WINDOW_COST = 3  # choosing between a window's value and the base's
CHEAP = 2  # up to this, computing a value again beats saving it for the backward pass

# Parts of arrays

SMALL_SHARE = 8  # a part is small if the array has so many times its bytes, and then nothing may cost the whole array
SMALL_ARRAY_BYTES = 512  # up to this, the whole costs no more than keeping track of a part
PAIRWISE_INDICES = 32  # among so few indices, repeats are found by comparing each pair

# Eager code

IN_PLACE_BYTES = 128 << 10  # from here on, adding to a cotangent in place saves more than its checks cost
SHARED_COPY_BYTES = 64 << 10  # from here on, looking for an earlier copy of an operand costs little beside making one
LARGE_WINDOW = 1 << 16  # elements; from here on, a threaded copy or fill repays the time that its plan takes
COMPILED_PARTS = 4  # of that size, up to which the same holds for joining them
LARGE_MATRIX = 1 << 16  # elements; from here on, a matrix times a vector gets a plain loop of its own
GRAM_DEPTH, GRAM_PRODUCT = 64, 1 << 20  # terms and multiplications, from which a transpose beats a second product
FUSED_SIZE = 1 << 15  # elements; from here on, a function of many ops repays a program of its own
FUSED_SHAPES = 64  # for which each such function keeps its program
GENERIC_RANK = 3  # generic loops are padded to this, so that most ranks share their code
SHORT_ROW, MANY_ROWS = 16, 1024  # so many rows this short get generic code for their length, which needs no masks
MANY_ACCESSES = 6  # with so many, a generic loop knows which run along its vectors, and tests none of them as it goes
GIL_WORK = 20_000  # a shorter program is over before another thread could use the interpreter

# Lowering: whether a value gets memory, or is computed where it is used

SHALLOW_PRODUCT = 4  # with so few terms per element, a matrix product is a plain loop, which fuses with its neighbours
MAX_INLINED_COST, MAX_INLINED_DEPTH, MAX_INLINED_INPUTS = 120, 40, 12  # beyond any of these, a value is stored
REUSE = 8  # an operand whose elements are each read so often counts as small
# A value with several uses is computed at each if it is within any pair: its cost, and elements read per result.
RECOMPUTED = (CHEAP, 1.5), (4, 1.125), (8, 1 / REUSE)
SMALL_PART = 0.5  # a window up to this share of its array is handled apart, and a larger one in a pass over the whole
TINY_AXIS = 4  # a vector along an axis this short would be mostly empty, so it is unrolled or moved outwards
LONG_AXIS = 16  # the least extent of the axis that takes its place
LIGHT_TERM_COST, MAX_LIGHT_TERMS = 4, 16  # a reduction of terms this cheap, which read little, unrolls this far

# Fusion and memory

MAX_LOOP_COST, MAX_LOOP_BUFFERS = 260, 28  # beyond these, spills and compile time outweigh the gain from merging loops
TINY_LOOP = 256  # elements; such loops run early, so that they do not stand between the steps of a band
REUSED_SIZE = 8192  # elements; from here on, a temporary takes over the memory of one that dies as it is made
LARGEST_FIRST = 256  # so many of the largest temporaries get their places by size
REGISTER_BYTES = 128  # in a program with loops, a buffer this small is a local, which can stay in registers
STACK_BYTES = 64 << 10  # a workspace up to this size is on the stack
RECYCLED_BYTES = 32 << 10  # from here on, the system would hand out fresh pages, so we keep freed buffers
MAX_FREE_BUFFERS, MAX_FREE_BYTES = 256, 256 << 20  # how much of them
MAX_SPARE_BYTES = 1 << 30  # of the one workspace that is kept besides
HUGE_PAGE_BYTES = 4 << 20  # from here on, a buffer asks for huge pages

# Transposed operands

TRANSPOSED_SIZE = 1 << 12  # elements; from here on, one is turned in squares first, and not read an element at a time
SQUARE_SIDE, STRIP_ROWS = 16, 64  # the most elements along such a square, and the rows that are turned together

# Chunks, for threads and caches

PARALLEL_WORK = 60_000  # less than this is over before a second thread pays
HANDOVER_WORK = 0.6  # more is needed for each byte that would then move between the caches of two cores
CHUNK_WORK, MAX_CHUNKS = 30_000, 64  # the least work in a chunk, and the most chunks that sharing work needs
SCRATCH_BYTES = (128 if SMALL_STACKS else 384) << 10  # of buffers that exist one chunk at a time, on a thread's stack
CHUNK_BYTES = min(
    192 << 10, SCRATCH_BYTES
)  # what a chunk of a band streams through, so that it stays in the second cache
KERNEL_WORK = 200  # a guess at a call of an array kernel, and at each element of a user's
OWN_KERNEL_WORK = 2  # the same for each element of one of ours
FOURIER_LINES = 16  # in a share of a transform, which computes several lines in each vector
NARROW_PRODUCT, PRODUCT_OVERHEAD = 8, 4  # fewer columns cost as much as this; a tile's stores count as so much depth
MIN_UNITS = 8  # steps form a band only if their rows divide into so many common parts
PRODUCT_ROWS, PRODUCT_COLUMNS = 48, 64  # fewer per chunk, and packing the other operand dominates
# Each chunk of columns reads the whole left operand, so it should have so many. A right operand of this size, with
# enough such chunks, is cut that way, as chunks of rows would each fetch all of it from beyond the second cache.
WIDE_COLUMNS, WIDE_BYTES = 192, 1 << 20
VECTOR_SPAN = 64  # a chunk of a flat loop is a multiple of this, and so a whole number of vectors
LINE_ELEMENTS = 16  # so many float32 fill a cache line, which two threads should not both write
REDUCED_ROWS = 16  # per chunk, so that partial results stay small beside the input

# Compiling

STORED_NODES = 24  # from here on, finding a program by its graph is quicker than the passes
SEPARATE_PARTS = 8  # with so many distinct loops, each is compiled and cached by itself
MAX_COMPILING_THREADS = 8  # more would wait for the interpreter, which writes the IR
QUICK_GLUE_WORK = 200_000  # with so much work for each step, the code that calls the steps need not be optimised
SLIGHT_SHARE = 200  # nor need a loop, if the mean step has so many times its work
LOOSE_NODES = 200  # a function this large leaves extents to run time, once it has met a second shape
FEATURE_MULTIPLE, MAX_FEATURES = 32, 4096  # but not an innermost one of this kind, which is unlikely to change

# Vector loops

FEW_IN_FLIGHT, MANY_IN_FLIGHT = 2, 4  # vectors per iteration
# Many are for a loop that latency bounds: a kernel of more instructions, a body and a count of elements at least these.
LONG_KERNEL, LONG_CHAIN, LONG_LOOP = 12, 40, 512
CLOSE_STRIDE = 4  # up to this, a shuffle of whole vectors is quicker than a load for each element
INLINE_SIZE = 64  # elements; inside a `scan` or `while_loop`, smaller loops are written in line
SINGLE_CHAIN_TERMS = 8  # a longer polynomial is evaluated as two halves side by side

# The matrix product

TILE_ROWS = 6  # times two vectors, that fills 12 of AVX2's 16 registers
BLOCK_DEPTH = 256  # terms between two visits to the result, for which a tile's left rows stay in the first cache
BLOCK_BYTES = (
    128 if SMALL_STACKS else 192
) << 10  # of the right operand, which stays in the second cache; twice that with AVX-512
BLOCK_ROWS = 48  # of a transposed left operand that are copied at once: whole tiles, and whole cache lines
COMPACT_BYTES = 32 << 10  # up to this, a right operand in C order is read where it is
# A right operand that several chunks read is packed once for all, if it is within this size and so many results.
PACKED_BYTES, PACKED_SHARE = 16 << 20, 4
DEFERRED_PRODUCT = 1024  # elements; a scan that sums products this large leaves them to one product afterwards
ACCELERATED_PRODUCT = 1 << 16  # multiplications; from here on, macOS uses Accelerate. This one is a guess.
FAR_STRIDE_BYTES = 256  # from here on, an unpacked panel would crowd a few sets of the cache

# Factorisations

UNROLLED_FACTOR, SMALL_FACTOR = 4, 12  # rows, up to which one is written out by entries, or takes plain loops
FACTOR_BLOCK = 96  # rows or columns that a thread hands to LAPACK at once
REFLECTIONS = 48  # that are applied to eigenvectors at once
TRIANGLE_STRIPS = 4  # in which a large product of triangles is computed
SOLVED_BLOCK = 16  # rows of a triangular system that BLAS solves at once
SOLVED_COLUMNS, SHARED_SOLVE = 128, 1 << 21  # the least columns and multiplications in a thread's part of one

# Sorting and searching

SELECTED_LENGTH, SELECTED_RANKS = 256, 8  # from so many elements, up to so many ranks are found without a whole sort
SEARCHED_LENGTH = 256  # from here on, NumPy's routine finds the position of a row's extreme

# Convolution

FEW_FILTERS = 4  # up to so many, channels are mixed before the window slides, as a vector of filters would be empty
MAX_UNROLLED_TAPS, MAX_POOLED_TAPS = 49, 16  # such a window, or one that pools, is written out as a slice for each tap
# Winograd's transforms pay from so many channels on each side, or twice that with AVX-512, whose products are quicker.
WINOGRAD_CHANNELS = 64
WINOGRAD_TILES = 48  # the kernel's transform costs as much as the products for so many tiles
NARROW_POSITIONS, NARROW_VECTORS = 3, 4  # of a tile of a convolution in narrow groups, which fills 12 registers
NARROW_STRIP = 9  # positions whose pixels stay in the first cache while all the channels pass
KERNEL_PARTS = 16  # at most, of the positions over which a small kernel's gradient is summed
CORRELATED_BLOCK = 1024  # sliding dot products that stay in the first cache while all taps pass
DIRECT_TAPS, DIRECT_ROWS = 128, 16  # with more elements or rows than these in the smaller array, the FFT is quicker

# Layers

MAX_SCORES = 512 * 512  # with more for each head, attention goes by tiles
QUERY_BLOCK, KEY_BLOCK = 256, 128  # their sides. Two of them stay in the second cache.
CAUSAL_GROUPS = 4  # of blocks of queries, each of which skips the keys after its last query
COMPILED_STEPS = 32, 4  # an eager recurrent layer runs so many steps in one compiled call. They serve every length.

# Waiting

PATIENCE_SECONDS = 5  # after which a terminal is told what is being compiled
YIELD_EVERY = 32  # spins of an idle worker. A pause takes 3 to 140 cycles, so the system call is what keeps time.
SPINS = 400 * YIELD_EVERY  # about 0.3 ms: bridges the gap between two steps, and soon gives the core back
POLL_NANOSECONDS = 100_000_000  # between two looks for Ctrl-C in a compiled loop
WORK_PER_LOOK, ITERATION_WORK = 50_000, 20  # between two looks at the clock there, and what an empty iteration counts

# Derivatives of `@njit` code

# Bytes that an outer loop may keep before it is checkpointed. A loop with a large state is bound by memory, and so
# costs most to run again. Its budget is so many snapshots, between these bounds.
MIN_RECORD_BUDGET, MAX_RECORD_BUDGET, SNAPSHOTS_PER_BUDGET = 16 << 20, 128 << 20, 128
STRIP_LENGTH = 1 << 14  # iterations of a loop without inner ones, between two looks at that budget
SMALLEST_TAPE_BLOCK = 1 << 18
TAPE_POOL_BYTES = 256 << 20  # of tape that stays allocated between calls
DEFERRED_STRIP = 256  # iterations whose terms wait in buffers, which must fit the first cache
TASKS = 16  # that a `prange` is cut into, whatever the number of threads
PRIVATE_ELEMENTS = 1 << 20  # in all tasks' copies of one array, beyond which there are fewer tasks
RECURSION_BYTES = 7 << 20 if sys.platform == "linux" else 400 << 10  # a little less than a thread's usual stack

# Solvers

INTERNED_GRAPHS = 64  # of functions given to solvers, so that an eager call finds the code of an earlier one
DENSE_UNKNOWNS = 2048  # up to this, a linear system of unknown pattern is factorised, and beyond it GMRES iterates
SPARSE_UNKNOWNS, SPARSE_DENSITY = 100, 0.1  # with more unknowns, a Jacobian this empty is factorised as a sparse one
KEPT_FACTORISATIONS, KEPT_FACTOR_BYTES = 64, 256 << 20  # sparse ones, which wait for their adjoint solves
MAX_PATTERN = 1 << 27  # entries, beyond which the search for a Jacobian's pattern gives up
RECORDED_STEPS, RECORDED_STEP_BYTES = (8, 256), 32 << 20  # of an ODE's solution that its adjoint holds at once
ODE_CHECKPOINTS = 20  # each halves the stretch that is left to reverse
