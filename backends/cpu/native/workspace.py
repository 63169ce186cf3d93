"""The memory of a native host program: counted blocks from malloc, which are used again within a call and across calls.

Page faults cost more than most kernels, so a freed block stays in the call's *workspace*, for the next request that
fills at least half of it. A call that ends can park its workspace for the next call on any thread. Since the workspace
lists every block, a call that fails has nothing to clean up.

A call's state is a *record* of 8-byte slots. A block has a header of 64 bytes before its data.
"""

from __future__ import annotations

from kcompile.backends.llvm.function import Module

SITE, THREADS, BLOCKS, _IDLE, SHOWN = range(5)
"""The slots of a record. From `SHOWN` on stand the values that a failed check shows."""
OUT_OF_MEMORY = 1
"""The site of a failed allocation, which shows the bytes that were wanted."""

_NEXT, _NEXT_IDLE, _CAPACITY, _USERS, _AGE = range(-8, -3)  # The header's slots, counted from the data.
_PATIENCE = 4  # Calls. A block that so many have not used belongs to sizes that are gone.
_PARKED = 64  # Workspaces: one for each thread that calls at the same time.
_HUGE = 4 << 20  # A block this large holds a whole huge page wherever it starts.
_MADV_HUGEPAGE = 14


def _at(name: str, base: str, slot: int) -> str:
    return f"%{name} = getelementptr i64, ptr %{base}, i64 {slot}"


_ALLOCATE = f"""
define internal ptr @workspace.allocate(ptr %record, i64 %bytes) nounwind {{
entry:
  {_at("idle", "record", _IDLE)}
  br label %search
search:
  %link = phi ptr [%idle, %entry], [%following, %consider]
  %block = load ptr, ptr %link
  %none = icmp eq ptr %block, null
  br i1 %none, label %fresh, label %consider
consider:
  {_at("following", "block", _NEXT_IDLE)}
  {_at("capacity.at", "block", _CAPACITY)}
  %capacity = load i64, ptr %capacity.at
  %spare = sub i64 %capacity, %bytes
  %most = add i64 %bytes, 256
  %is_enough = icmp uge i64 %capacity, %bytes
  %is_snug = icmp ule i64 %spare, %most
  %fits = and i1 %is_enough, %is_snug
  br i1 %fits, label %reuse, label %search
reuse:
  %rest = load ptr, ptr %following
  store ptr %rest, ptr %link
  br label %done
fresh:
  %is_absurd = icmp slt i64 %bytes, 0
  br i1 %is_absurd, label %failed, label %ask
ask:
  %headroom = lshr i64 %bytes, 3
  %wanted = add i64 %bytes, %headroom
  %rounded = add i64 %wanted, 63
  %room = and i64 %rounded, -64
  %whole = add i64 %room, 64
  %memory = call ptr @aligned_alloc(i64 64, i64 %whole)
  %is_refused = icmp eq ptr %memory, null
  br i1 %is_refused, label %failed, label %enter
enter:
  call void @workspace.advise(ptr %memory, i64 %whole)
  {_at("new", "memory", 8)}
  {_at("blocks", "record", BLOCKS)}
  {_at("new.next", "new", _NEXT)}
  {_at("new.capacity", "new", _CAPACITY)}
  %others = load ptr, ptr %blocks
  store ptr %others, ptr %new.next
  store ptr %new, ptr %blocks
  store i64 %room, ptr %new.capacity
  br label %done
done:
  %found = phi ptr [%block, %reuse], [%new, %enter]
  {_at("users", "found", _USERS)}
  {_at("age", "found", _AGE)}
  store i64 1, ptr %users
  store i64 0, ptr %age
  ret ptr %found
failed:
  {_at("site", "record", SITE)}
  {_at("shown", "record", SHOWN)}
  store i64 {OUT_OF_MEMORY}, ptr %site
  store i64 %bytes, ptr %shown
  ret ptr null
}}"""

_ADVISE = f"""
define internal void @workspace.advise(ptr %memory, i64 %bytes) nounwind {{
entry:
  %is_huge = icmp uge i64 %bytes, {_HUGE}
  br i1 %is_huge, label %advise, label %done
advise:
  %address = ptrtoint ptr %memory to i64
  %negated = sub i64 0, %address
  %skipped = and i64 %negated, 65535
  %start = getelementptr i8, ptr %memory, i64 %skipped
  %left = sub i64 %bytes, %skipped
  %length = and i64 %left, -65536
  call i32 @madvise(ptr %start, i64 %length, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret void
}}"""

_COUNT = f"""
define internal void @workspace.count(ptr %record, ptr %block, i64 %change) nounwind {{
entry:
  %is_foreign = icmp eq ptr %block, null
  br i1 %is_foreign, label %done, label %count
count:
  {_at("users", "block", _USERS)}
  %before = load i64, ptr %users
  %after = add i64 %before, %change
  store i64 %after, ptr %users
  %is_unused = icmp eq i64 %after, 0
  br i1 %is_unused, label %rest, label %done
rest:
  {_at("idle", "record", _IDLE)}
  {_at("following", "block", _NEXT_IDLE)}
  %others = load ptr, ptr %idle
  store ptr %others, ptr %following
  store ptr %block, ptr %idle
  br label %done
done:
  ret void
}}"""

# Frees the blocks that have been unused for `patience` calls, makes the others idle, and returns the first.
_SWEEP = f"""
define internal ptr @workspace.sweep(ptr %first, i64 %patience) nounwind {{
entry:
  br label %next
next:
  %block = phi ptr [%first, %entry], [%following, %keep], [%following, %drop]
  %kept = phi ptr [null, %entry], [%block, %keep], [%kept, %drop]
  %none = icmp eq ptr %block, null
  br i1 %none, label %done, label %consider
consider:
  {_at("link", "block", _NEXT)}
  {_at("idle", "block", _NEXT_IDLE)}
  {_at("age.at", "block", _AGE)}
  %following = load ptr, ptr %link
  %age = load i64, ptr %age.at
  %is_stale = icmp sge i64 %age, %patience
  br i1 %is_stale, label %drop, label %keep
keep:
  %older = add i64 %age, 1
  store i64 %older, ptr %age.at
  store ptr %kept, ptr %link
  store ptr %kept, ptr %idle
  br label %next
drop:
  {_at("memory", "block", -8)}
  call void @free(ptr %memory)
  br label %next
done:
  ret ptr %kept
}}"""

_OPEN = f"""
define internal void @workspace.open(ptr %record) nounwind {{
entry:
  br label %try
try:
  %place = phi i64 [0, %entry], [%following, %try]
  %at = getelementptr ptr, ptr @workspace.parked, i64 %place
  %found = atomicrmw xchg ptr %at, ptr null acquire
  %following = add i64 %place, 1
  %none = icmp eq ptr %found, null
  %has_more = icmp ult i64 %following, {_PARKED}
  %again = and i1 %none, %has_more
  br i1 %again, label %try, label %done
done:
  {_at("site", "record", SITE)}
  {_at("blocks", "record", BLOCKS)}
  {_at("idle", "record", _IDLE)}
  store i64 0, ptr %site
  store ptr %found, ptr %blocks
  store ptr %found, ptr %idle
  ret void
}}"""

# After a failed allocation, nothing is kept.
_CLOSE = f"""
define internal void @workspace.close(ptr %record) nounwind {{
entry:
  {_at("site.at", "record", SITE)}
  {_at("blocks", "record", BLOCKS)}
  %site = load i64, ptr %site.at
  %is_short = icmp eq i64 %site, {OUT_OF_MEMORY}
  %patience = select i1 %is_short, i64 0, i64 {_PATIENCE}
  %first = load ptr, ptr %blocks
  %kept = call ptr @workspace.sweep(ptr %first, i64 %patience)
  br label %try
try:
  %place = phi i64 [0, %entry], [%following, %taken]
  %at = getelementptr ptr, ptr @workspace.parked, i64 %place
  %outcome = cmpxchg ptr %at, ptr null, ptr %kept release monotonic
  %is_parked = extractvalue {{ptr, i1}} %outcome, 1
  br i1 %is_parked, label %done, label %taken
taken:
  %following = add i64 %place, 1
  %has_more = icmp ult i64 %following, {_PARKED}
  br i1 %has_more, label %try, label %full
full:
  call ptr @workspace.sweep(ptr %kept, i64 0)
  br label %done
done:
  ret void
}}"""

_RELEASE = f"""
define internal void @workspace.release() nounwind {{
entry:
  br label %next
next:
  %place = phi i64 [0, %entry], [%following, %next]
  %at = getelementptr ptr, ptr @workspace.parked, i64 %place
  %found = atomicrmw xchg ptr %at, ptr null acquire
  call ptr @workspace.sweep(ptr %found, i64 0)
  %following = add i64 %place, 1
  %has_more = icmp ult i64 %following, {_PARKED}
  br i1 %has_more, label %next, label %done
done:
  ret void
}}"""


def define(module: Module, triple: str, attributes: str, parks: bool = True) -> None:
    """Adds the functions, each compiled with these attributes."""
    silent = "define internal void @workspace.advise(ptr %memory, i64 %bytes) nounwind {\n  ret void\n}"
    advise = _ADVISE if "linux" in triple else silent
    functions = {"allocate": _ALLOCATE, "advise": advise, "count": _COUNT, "sweep": _SWEEP}
    if parks:
        functions |= {"open": _OPEN, "close": _CLOSE, "release": _RELEASE}
        module.symbols["workspace.parked"] = f"@workspace.parked = internal global [{_PARKED} x ptr] zeroinitializer"
    module.symbols |= {f"workspace.{name}": text.replace("nounwind", attributes) for name, text in functions.items()}
    module.symbols |= {
        "aligned_alloc": "declare ptr @aligned_alloc(i64, i64)",
        "madvise": "declare i32 @madvise(ptr, i64, i32)",
        "free": "declare void @free(ptr)",
    }
