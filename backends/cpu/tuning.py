"""Every constant that the CPU's schedule is tuned by, with its reason. Costs are in instructions."""

from __future__ import annotations

from kcompile.backend import Costs
from kcompile.backends.cpu import machine

# ---- Derived from the caches. Each was measured with 32 KB, 512 KB and 32 MB. ----


def costs() -> Costs:
    """A kernel has several tensors, so one stays cached if it takes a quarter of the last level."""
    return Costs(cache_bytes=machine.caches()[3] // 4, head_shapes=HEAD_SHAPES, tiles_rows=True)


def streamed_bytes() -> int:
    """Storing past a 32 MB cache halves the time of a 40 MB copy, and adds a third to that of an 8 MB one."""
    return machine.caches()[3] * 7 // 8


def kept_bytes() -> int:
    """Kept rows live on the stack, and should stay in the second-level cache beside what is being read."""
    return min(machine.caches()[2] // 2, 256 << 10)


def smallest_sorted_destination() -> int:
    """One that fits the first-level cache is cheaper to copy for each thread, and has too few rows to share out."""
    return machine.caches()[1]


def largest_weight() -> int:
    """Every tile reads all of a weight. Past the second-level cache, the library's blocking of it wins."""
    return min(machine.caches()[2], 512 << 10)


def largest_lone_weight() -> int:
    """With nothing to fuse, tiles on Zen 3 beat the library up to 64 by 64 in f64, and trail it at 128 by 128."""
    return largest_weight() if outruns_the_library() else machine.caches()[1]


def fewest_tiled_rows() -> int:
    """Packing a weight costs as much as multiplying 10 to 30 rows by it, and each thread does so."""
    return 64 if outruns_the_library() else 256


def outruns_the_library() -> bool:
    """On AMD's processors with AVX-512, which alone have `sse4a` too, MKL's products run at half our speed."""
    return {"sse4a", "avx512f"} <= machine.host().features


def tile_bytes() -> int:
    """The rows that are in use at once share the second-level cache with the weights."""
    return machine.caches()[2] // 4


# ---- Tiles of rows ----
WIDEST_TILED_ROW = 1024  # Elements. With longer rows, a tile leaves the second-level cache.
TILE_STEP = 24  # Rows. Blocks of 4, 6 and 8 rows all divide it.
LARGEST_TILE = 96  # A weight's gradient is loaded and stored once a tile, which then takes under a tenth of its time.
# Bytes. Rows this far apart fall into so few sets of the first-level cache that a panel leaves it.
CROWDED_STRIDE = 512
# Terms that a product sums in one chain. A chain of 1,024 has twice the library's error, and a panel of so many rows of
# 256 bytes stays in the first-level cache.
PRODUCT_SLICE = 128
MOST_BLOCK_ROWS = 8  # Each needs a register for its address.
MOST_STAGES = 48  # LLVM's time grows faster than a function's length.
SCATTERED_PER_COLUMN = 2  # A scatter that spreads a product's row further than this gains more from sorting.

# ---- Sorting a scatter's index ----
NARROWEST_SORTED_ROW = 128  # Bytes. Sorting costs about 2 ns a key, which a row of two cache lines repays.
NARROWEST_FOLDED_ROW = 16  # Where the index is sorted anyway. A shorter row leaves most of a vector idle.
MOST_ROWS_PER_KEY = 4  # Every destination row is visited, so most should have something coming.
KEYS_PER_THREAD = 8192  # Fewer do not pay for waking a thread.

# ---- Random numbers ----
FEWEST_DRAWS = 2048  # The library takes 5 to 10 ns a number, and moving the generator's state takes 20 microseconds.

# ---- Shapes ----
GOOD_ENOUGH = 0.6  # With this share of its lanes in use, a nest is not tried in other shapes.
WORTH_KEEPING = 5  # A value that costs this much is kept for the next pass over its row.
SHORT, SHORTISH = 4, 9  # Loops this short are always unrolled; up to the second length, if that comes out cheaper.
LONG_FOLD = 256  # Copies of a fold this long compete for registers.
MOST_HEADS = 16  # A loop this short around a ragged fold is unrolled, so that the indices are walked once.
# Heads and their width, where all fit into one step of 64 lanes. With two steps, each walks the indices again, and
# storing each head's weights first is 1.4 times as fast.
HEAD_SHAPES = frozenset((heads, width) for width in (2, 4, 8, 16) for heads in range(2, 64 // width + 1))
MOST_UNROLLED_NODES, MOST_JAMMED_NODES = 1500, 300  # LLVM's time grows faster than its input.
WORTH_SHARING = 16  # Nodes of a gather's address. A shorter one costs less than storing to all channels in turn.
THINNEST_BORDER = 8  # A border narrower than a vector stays a mask.
ENOUGH_TO_SHARE = 256  # A shorter loop is merged with the one inside it, so that threads get even shares.

# ---- Lanes ----
LOOP = 2  # Counting and branching.
WHILE_TRIPS = 16  # A bisection of 65,536 entries.
SEARCH_STEP = 24  # Without lanes, each step of a search waits for its load, or is mispredicted.
GATHER, SCATTER = 5.0, 5.5  # For each lane. On Zen 4, a loop of nothing else runs 1.6 times as fast without lanes.
NARROW_SCATTER = 9.0  # Narrower vectors save less: on Zen 3, assembling a matrix is 1.4 times as fast without lanes.
PAGE_JUMP = 8  # Stores a page or more apart share few sets of the cache, and each fetches a whole line.
LATENCY = 6  # A scalar accumulation waits for the one before it.
APART = 1.15  # Running a fold for each lane in turn must save more than a little.
MOST_WAITING_STORES = 6  # More values than this, kept for the end of a body, push others out of the registers.
MOST_LANES = 64  # A mask must fit an integer.
MOST_RAGGED_WEIGHT = 800  # Vectors times instructions in one step around a ragged fold, past which registers spill.

# ---- Masks ----
WORTH_SKIPPING = 12  # The cost of an exponential. Testing a mask and branching takes about three.
SHORTEST_SKIPPING_LOOP = 128  # In a shorter row, few whole vectors are hidden.
STEPS_AFTER_A_MASK = 4  # Softmax scales, subtracts the maximum and takes the exponential.

# ---- Threads ----
FIXED_PARTS = 16  # In deterministic mode, sums are cut into at most so many. Each takes a copy of the result.
OWNERS_SCAN = 4  # What a thread spends on an iteration whose row another owns.
WORK_PER_THREAD = 30_000  # Waking the team costs about this much.
BRIEF = 10_000  # Letting go of Python's lock, and getting it back, can cost more.
COPY_COST = 2  # For each element of a private copy: filling it, and merging it from another core's cache.
ENOUGH_STEPS = 16  # With fewer, threads get uneven shares.
RANGES_PER_THREAD = 64  # Of a loop whose iterations differ in length.
STRAIGHT_ITERATIONS = 2048  # Of a procedure without loops, to earn the microsecond that waking a thread takes.
LARGEST_NATIVE_STEP = 32 << 20  # Bytes that a loop's step allocates. Beside more work, Python's launches cost nothing.

# ---- Sums and scatters ----
LONGEST_F32_SUM = 32  # More terms in one lane are summed in f64, to be as accurate as eager's cascades.
FEW_ELEMENTS, MANY_TERMS = 1024, 256  # Copies in f64 this small stay in the first-level cache, and cost nothing more.
SOME_ELEMENTS, SOME_TERMS = 1 << 18, 4  # Any index may have a hub. Up to here f64 costs at most 7% for single numbers,
POINT = 4  # and for rows this short.
MOST_ROWS_WITH_RUNS = 2  # Of an edge's two ends, one is often sorted. More scatters than that go to computed places.
STRANDS = 4  # On Zen 3, they make a sorted scalar scatter 2.5 times as fast.
LONGEST_STRAND = 24  # Ops. A longer body hides the wait by itself.
LEAST_STRANDED = 4096  # Iterations. A shorter loop does not repay the longer code.

# ---- Prefetching ----
DISTANCE = 20  # Iterations. Measured on rows of 256 bytes from a 50 MB table, 16 to 24 are best.
MOST_STREAMED_ROWS = 8  # With AVX2, streaming eleven rows side by side made a kernel a third slower.
ROWS_AHEAD_BYTES, STREAM_AHEAD, COLUMN_AHEAD = 8192, 4096, 512  # The processor stops at the end of a 4 KB page.
PAGE, MOST_PIECES = 4096, 32  # A long body hides no wait, so all the lines of its row are asked for.
SHORT_ROW, JUMPS_AHEAD = 1024, 4  # 4 rows ahead, a transposition of heads is 1.5 times as fast.
SMALLEST_TENSOR = 1 << 20  # A smaller one stays in the second-level cache.
MOST_LINES = 8  # The processor follows a longer row by itself.
LONGEST_ADDRESS = 24  # Nodes. A longer one costs more to compute twice than the wait.
