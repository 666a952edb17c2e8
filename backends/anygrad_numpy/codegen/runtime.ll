; The native runtime. runtime.py substitutes the placeholders that begin with a dollar sign.

; The work queue packs a job ID (bits 32-63) and the unclaimed chunk range: its front (bits 16-31)
; and back (bits 0-15). The caller claims chunks from the front and the workers from the back, so
; each thread tends to get the same chunks and keep their data in its cache.
@queue = global i64 0, align 128
@done_count = global i64 0, align 128
@busy = global i64 0, align 128
@kernel = global ptr null
@pointers = global ptr null
@task_count = global i64 0
@chunk_count = global i64 0
; Workers with an index of at least `worker_limit` sleep. A worker's entry in `sleeper_locks` is its
; lock while it sleeps, and null otherwise.
@worker_limit = global i64 0, align 128
@worker_count = global i64 0
@sleeper_locks = global [$max_workers x ptr] zeroinitializer, align 128

define internal i1 @try_run_chunk(i1 %from_front) {
  %queue = load atomic i64, ptr @queue acquire, align 8
  %back = and i64 %queue, 65535
  %upper = lshr i64 %queue, 16
  %front = and i64 %upper, 65535
  %has_chunk = icmp ult i64 %front, %back
  br i1 %has_chunk, label %try, label %idle
try:
  %delta = select i1 %from_front, i64 65536, i64 -1
  %next = add i64 %queue, %delta
  %swap = cmpxchg ptr @queue, i64 %queue, i64 %next acq_rel acquire
  %is_claimed = extractvalue {i64, i1} %swap, 1
  br i1 %is_claimed, label %run, label %retry
run:
  %last = sub i64 %back, 1
  %chunk = select i1 %from_front, i64 %front, i64 %last
  %kernel = load ptr, ptr @kernel
  %pointers = load ptr, ptr @pointers
  %task_count = load i64, ptr @task_count
  %chunk_count = load i64, ptr @chunk_count
  %low = mul i64 %chunk, %task_count
  %high = add i64 %low, %task_count
  %begin = udiv i64 %low, %chunk_count
  %end = udiv i64 %high, %chunk_count
  call void %kernel(ptr %pointers, i64 %begin, i64 %end)
  atomicrmw add ptr @done_count, i64 1 release
  br label %retry
retry:
  ret i1 true
idle:
  $pause
  ret i1 false
}

define internal void @run_parallel(ptr %kernel, ptr %pointers, i64 %task_count, i64 %chunk_count) {
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %publish, label %serial
serial:
  call void %kernel(ptr %pointers, i64 0, i64 %task_count)
  ret void
publish:
  store ptr %kernel, ptr @kernel
  store ptr %pointers, ptr @pointers
  store i64 %task_count, ptr @task_count
  store i64 %chunk_count, ptr @chunk_count
  store atomic i64 0, ptr @done_count monotonic, align 8
  %old = load atomic i64, ptr @queue monotonic, align 8
  %filled = or i64 %old, 4294967295
  %job = add i64 %filled, 1
  %queue = or i64 %job, %chunk_count
  store atomic i64 %queue, ptr @queue release, align 8
  %worker_limit = load atomic i64, ptr @worker_limit monotonic, align 8
  %other_chunk_count = sub i64 %chunk_count, 1
  %wake_count = call i64 @llvm.umin.i64(i64 %worker_limit, i64 %other_chunk_count)
  call void @wake_sleepers(i64 %wake_count)
  br label %run_chunks
run_chunks:
  call i1 @try_run_chunk(i1 true)
  %done_count = load atomic i64, ptr @done_count acquire, align 8
  %is_done = icmp eq i64 %done_count, %chunk_count
  br i1 %is_done, label %finish, label %run_chunks
finish:
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

; Runs the command buffer that is item 0 of a tuple of NumPy arrays. The first word of item 1 is the
; error flag. Getting an array's address in Python takes longer than a small step, so it is read
; here: the data pointer follows the array's object header, as the items follow a tuple's header.
define i32 @run(ptr %tuple) {
  %arrays = getelementptr i8, ptr %tuple, i64 $tuple_header
  %commands = call ptr @get_array_data(ptr %arrays, i64 0)
  %error_flag = call ptr @get_array_data(ptr %arrays, i64 1)
  store i64 0, ptr %error_flag
  %result = call i32 @run_commands(ptr %commands, ptr %arrays)
  ret i32 %result
}

define internal i32 @run_commands(ptr %commands, ptr %arrays) {
entry:
  ; The kernel of tensor_guard.py reads the array objects through pointers[-1].
  %arrays_slot = alloca ptr, i64 $max_pointers
  store ptr %arrays, ptr %arrays_slot
  %pointers = getelementptr ptr, ptr %arrays_slot, i64 1
  %error_flag = call ptr @get_array_data(ptr %arrays, i64 1)
  br label %next
next:
  %command = phi ptr [%commands, %entry], [%entry_address, %called]
  %kernel = load ptr, ptr %command
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %finish, label %prepare
prepare:
  %header = load [4 x i64], ptr %command
  %task_count = extractvalue [4 x i64] %header, 1
  %chunk_count = extractvalue [4 x i64] %header, 2
  %pointer_count = extractvalue [4 x i64] %header, 3
  %entries = getelementptr i64, ptr %command, i64 4
  br label %fill
fill:
  %i = phi i64 [0, %prepare], [%next_i, %resolve]
  %entry_address = getelementptr [2 x i64], ptr %entries, i64 %i
  %is_full = icmp eq i64 %i, %pointer_count
  br i1 %is_full, label %call, label %resolve
resolve:
  %pair = load [2 x i64], ptr %entry_address
  %index = extractvalue [2 x i64] %pair, 0
  %offset = extractvalue [2 x i64] %pair, 1
  %base = call ptr @get_array_data(ptr %arrays, i64 %index)
  %pointer = getelementptr i8, ptr %base, i64 %offset
  %slot = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %pointer, ptr %slot
  %next_i = add i64 %i, 1
  br label %fill
call:
  %is_parallel = icmp ugt i64 %chunk_count, 1
  br i1 %is_parallel, label %parallel, label %serial
parallel:
  call void @run_parallel(ptr %kernel, ptr %pointers, i64 %task_count, i64 %chunk_count)
  br label %called
serial:
  call void %kernel(ptr %pointers, i64 0, i64 %task_count)
  br label %called
called:
  %error = load volatile i64, ptr %error_flag
  %is_ok = icmp eq i64 %error, 0
  br i1 %is_ok, label %next, label %finish
finish:
  %result = phi i32 [0, %next], [1, %called]
  ret i32 %result
}

define ptr @run_as_builtin(ptr %self, ptr %tuple) {
  %result = call i32 @run(ptr %tuple)
  %number = zext i32 %result to i64
  %bool_object = call ptr inttoptr (i64 $to_bool to ptr)(i64 %number)
  ret ptr %bool_object
}

define internal ptr @get_array_data(ptr %arrays, i64 %index) {
  %item = getelementptr ptr, ptr %arrays, i64 %index
  %array = load ptr, ptr %item
  %field = getelementptr i8, ptr %array, i64 $object_header
  %data = load ptr, ptr %field
  ret ptr %data
}

; Never returns. The worker holds its own lock, so it sleeps by acquiring the lock again.
define void @run_worker(ptr %unused) {
entry:
  %index = atomicrmw add ptr @worker_count, i64 1 monotonic
  %slot = getelementptr ptr, ptr @sleeper_locks, i64 %index
  %lock = call ptr inttoptr (i64 $allocate_lock to ptr)()
  br label %acquire
acquire:
  call i32 inttoptr (i64 $acquire_lock to ptr)(ptr %lock, i32 1)
  br label %spin
spin:
  %idle = phi i64 [0, %acquire], [%next, %poll]
  %limit = load atomic i64, ptr @worker_limit monotonic, align 8
  %is_excess = icmp uge i64 %index, %limit
  br i1 %is_excess, label %sleep, label %poll
poll:
  %found = call i1 @try_run_chunk(i1 false)
  %incremented = add i64 %idle, 1
  %next = select i1 %found, i64 0, i64 %incremented
  %should_sleep = icmp ugt i64 %next, $max_spins
  br i1 %should_sleep, label %sleep, label %spin
sleep:
  store atomic ptr %lock, ptr %slot release, align 8
  br label %acquire
}

; Wakes those of the first `count` workers that sleep. Only the thread that set `busy` calls it.
define internal void @wake_sleepers(i64 %count) {
entry:
  br label %next
next:
  %index = phi i64 [0, %entry], [%next_index, %check], [%next_index, %wake]
  %next_index = add i64 %index, 1
  %has_more = icmp ult i64 %index, %count
  br i1 %has_more, label %check, label %finish
check:
  %slot = getelementptr ptr, ptr @sleeper_locks, i64 %index
  %lock = load atomic ptr, ptr %slot acquire, align 8
  %is_awake = icmp eq ptr %lock, null
  br i1 %is_awake, label %next, label %wake
wake:
  store atomic ptr null, ptr %slot release, align 8
  call void inttoptr (i64 $release_lock to ptr)(ptr %lock)
  br label %next
finish:
  ret void
}

define void @reset_state() {
entry:
  store i64 0, ptr @queue
  store i64 0, ptr @busy
  store i64 0, ptr @worker_count
  store i64 0, ptr @worker_limit
  br label %clear
clear:
  %index = phi i64 [0, %entry], [%next_index, %clear]
  %slot = getelementptr ptr, ptr @sleeper_locks, i64 %index
  store ptr null, ptr %slot
  %next_index = add i64 %index, 1
  %has_more = icmp ult i64 %next_index, $max_workers
  br i1 %has_more, label %clear, label %finish
finish:
  ret void
}

declare i64 @llvm.umin.i64(i64, i64)
$declaration
