"""Every constant that the GPU's schedule is tuned by, with its reason. They are estimates for an H100."""

from kcompile.backend import Costs

WARP = 32
BLOCK = 256  # Threads. Eight blocks then fill a multiprocessor.
RESIDENT_THREADS = 2048  # On one multiprocessor.
WAVES = 8  # Blocks launched for each that fits, so that the last to finish leave little of the GPU idle.
ENOUGH_THREADS = 1 << 16  # A quarter of what an H100 holds, with 16-byte loads in flight, uses its bandwidth.
LARGEST_TEAM = 512  # That leaves each thread 128 registers,
LIGHT_KERNEL = 64  # which a kernel of more scalar ops than this may not get by with.
STEPS = 4  # Vectors for each member of a team: enough to keep loads in flight, few enough to keep a row in registers.
LONG = 32  # Steps of one thread, beyond which more threads are worth another kernel.
TINY = 4  # A loop this short is written out.
SHORT_STEP = 32  # Ops in the step of a fold. Several of a longer one in flight would use up a thread's registers.
SMALL_BESIDE = 8  # A tensor this many times smaller than the others stays in the first-level cache.
SKEWED_VECTORS = 8  # In a shorter row, the two ends would cost more than the vectors between them save.
MOVING_CELLS = 128  # Registers for what a step of a loop reads and stores. A longer step takes shorter vectors.
KEPT_CELLS = 64  # Of a thread's registers, for rows that a later loop needs again.
MOST_RECORD_VECTORS = 4  # The shuffles that coalesce a short record grow with the square of this.
WORK_OF_A_BLOCK = 4096  # Every block computes what stands outside the loops, which may take each thread 16 steps.
SHORTEST_CHUNK = 32  # Partial results are written and read again, which then adds a sixteenth to the traffic.
RAGGED_CHUNK = 128  # A row costs two chunks, and a step for each further one: least near the root of a hub's length.
FEW_ENTRIES = 1 << 14  # With fewer, no hub is long enough to pay for a second kernel.
SHARED_BYTES = 32 << 10  # Of the 48 KiB that a block may have without asking.
UPDATES_PER_ELEMENT = 256  # Each block clears and flushes a whole copy, which pays only if many more go into it.
COPIES = 64  # Of a crowded destination in global memory: about one for each slice of the second-level cache,
SPREAD_ELEMENTS = 1 << 17  # and at most a megabyte in all, which takes less time to fill than a launch does.
ROUNDS = 4  # Steps that a thread makes for each atomic that its block ends with.

# ---- Sorted scatters. The cost of a sort is in the bytes that atomics would move meanwhile, at 2.5 TB/s. ----
SORT_BYTES = 256 << 20  # torch's sort and what surrounds it are about ten launches.
SORT_BYTES_FOR_A_KEY = 200  # Four passes of a radix sort read and write a key and its position, at half that rate.
NARROWEST_SORTED_ROW = 64  # Bytes. In sorted order, what is read for each edge is a gather of whole sectors.
ATOMIC_CACHE_BYTES = 24 << 20  # A larger destination leaves the second-level cache between two updates of a row.

# ---- Tiles of rows ----
SMALL_WEIGHT = 64 * 64  # Elements. Up to here, memory bounds a library's product, and fusing saves that traffic.
LARGEST_WEIGHT = 128 * 192  # Beyond that, tiles pay only for a product so brief that its launch is most of it:
BRIEF_PRODUCT = 1 << 27  # so many multiplications take about 10 microseconds at a third of the peak.
LARGEST_TILE = 64  # Rows. With 64 columns, that gives each thread 4 by 4 sums.
SMALLEST_TILE = 16  # The rows of one instruction of the tensor cores.
ENOUGH_TILES = 256  # Two for each multiprocessor.
WIDEST_PANEL = 128  # Columns. The slices of the factors then take 11 KiB, which leaves SHARED_BYTES for the tile.

# An H100 has two halves of 25 MB in its second level, and one tensor may take a third of a half. The costs of bytes,
# gathers and launches are still a CPU's, since none has been measured on a GPU.
COSTS = Costs(
    cache_bytes=8 << 20, widest_row=2 * WARP, few_iterations=BLOCK, short_total=WORK_OF_A_BLOCK, tiles_rows=True
)
