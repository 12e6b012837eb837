"""The queue, its memory budget, the two threads and the stores. Knows nothing of tensors.

    callers --queue--> Encoder --Outbox--> Storer --> Store

Callers append scalars, jobs and barriers to one queue, which fixes the order of events. The
encoding thread runs the jobs and encodes the results in that order. The storing thread writes them,
so reducing goes on while storage hangs. Each starts on demand and ends when idle. So does a
third, which exists only where a `Tap` has listeners.

A caller is any thread, or a signal handler or finalizer that interrupts one, and Ctrl-C may stop it
anywhere. So no state is guarded by a lock, and none leans on the GIL. Each piece either has one
writer, or is a built-in container that changes by one call at a time. This is all of it:

    State                    Written by                        Read by
    -----------------------  --------------------------------  -----------------------------
    Pipeline._fresh          callers, only ever to False       callers
    Encoder.queue            callers append, the encoder pops  callers, helpers (*)
    Encoder.submitted        callers append to a RunningTotal  callers, the encoder
    Encoder._finished        the encoder                       callers
    Encoder.attention        the encoder                       callers
    Encoder.phase            the encoder                       callers
    Job.total_after          its caller, before it is queued   the encoder
    Job.prepare              the one helper that drew it (*)   the encoder, afterwards
    Job.batched              the encoder                       the encoder
    Job.tapped               the encoder puts                  the caller that waits for it
    Tap.is_open, wants_all   anyone, only ever to True         callers, the encoder
    Tap._noted               callers replace it whole          the encoder
    Tap._backlog             the encoder appends, the tap's    the tap's thread
                             thread pops
    Tap._bytes_in            the encoder                       callers
    Tap._bytes_out           the tap's thread                  callers, the encoder
    Tap._busy_since          the tap's thread                  callers
    Barrier.place            the encoder                       the caller that waits for it
    Barrier.insists          the storer, once it is queued     the storer
    Barrier.passed           the storer releases it            the caller that waits for it
    BufferPool._live         callers add, the collector        callers, the encoder
                             discards
    BufferPool._idle         the encoder appends, anyone pops  callers, the encoder
    Outbox._waiting          the encoder inserts; whichever    callers, the encoder,
                             thread pops an item owns it       the storer
    Outbox._sent             the encoder                       the storer
    Outbox.last_barrier      the encoder                       the storer
    Outbox._bytes_in         the encoder                       callers, the storer
    Outbox.dropped           the encoder                       callers, the storer
    Outbox._bytes_out        the storer                        callers, the encoder
    Outbox.reported          the storer                        callers, the encoder
    Outbox.batch             the storer                        callers
    Outbox.files             the storer                        callers
    Outbox._files_bytes      the storer                        the encoder
    Storer._wanted           callers append, the storer pops   the storer
    Storer.trouble           the storer                        callers
    Storer.status            the storer replaces it whole      callers, the encoder
    Status.unannounced       whoever takes it gives a warning
    Store.newest             the storer                        callers
    LocalStore._files        the storer, as is each EventFile  callers, to count losses
    Worker._bell             anyone puts, its thread gets      anyone
    Worker._turn             a thread takes it or leaves       anyone
    Worker._thread           the thread that has the turn      callers

    Shared by all the writers of a process:
    lifecycle._pipelines     callers add, the collector        the exit and fork hooks
                             discards
    lifecycle._hooked        callers add                       callers
    lifecycle.exiting        the exit hook                     callers, encoders
    threads._idle            helpers append, anyone pops
    new_files._numbers       storers draw from it
    new_files._seconds_used  storers add and discard           storers
    storer._inherited        the fork hook appends
    assets._merging          the storer whose claim came first storers

    (*) The threads of `prepare_together`, which the encoder waits for.

Every other attribute is constant, or belongs to one thread. Two rules connect the pieces:

1. An item is in the queue, or `phase` is ENCODING, or the outbox counts its bytes, until it is
   stored or `trouble` tells that it is set aside. Each stage shows it before the last one stops,
   and `Pipeline._settle` looks at them in that order, so it cannot miss one.
2. A caller appends and then reads `attention`. An encoder that leaves sets `attention` to 0 and
   then reads the queue. One of the two sees the other, so nothing is left without a thread.
"""
