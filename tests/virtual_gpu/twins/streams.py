"""Programs for one process."""

import tempfile
import threading

import torch
from virtual_gpu.twins.expectations import finds, raises


def _two_streams():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    return main, side


@finds("stream-race")
def read_before_written(right):
    main, side = _two_streams()
    x = torch.ones(8, device="cuda")  # <-
    if right:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        y = x * 2  # <-
        assert y.tolist() == [2] * 8


@finds("stream-race")
def written_while_read(right):
    x = torch.ones(8, device="cuda")
    main, side = _two_streams()
    with torch.cuda.stream(side):
        y = x * 2  # <-
    if right:
        main.wait_event(side.record_event())
    x.zero_()  # <-
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 8


@finds("stream-race")
def event_recorded_too_early(right):
    x = torch.ones(8, device="cuda")
    main, side = _two_streams()
    event = side.record_event()
    with torch.cuda.stream(side):
        x.add_(1)  # <-
    if right:
        event.record(side)
    main.wait_event(event)
    assert x.sum().item() == 16  # <-


@finds("stream-race")
def item_waits_for_its_own_stream_only(right):
    x, other = torch.ones(8, device="cuda"), torch.ones((), device="cuda")
    _, side = _two_streams()
    with torch.cuda.stream(side):
        x.add_(1)  # <-
    with torch.cuda.stream(side if right else None):
        other.item()
    assert x.sum().item() == 16  # <-


@finds("stream-race")
def columns_overlap(right):
    x = torch.zeros(6, 8, device="cuda")
    _, side = _two_streams()
    with torch.cuda.stream(side):
        x[:, : 4 if right else 5].fill_(1)  # <-
    x[:, 4:].fill_(2)  # <-
    torch.cuda.synchronize()
    assert x.sum().item() == 72


@finds("stream-race")
def backward_races(right):
    w, x = torch.ones(8, device="cuda", requires_grad=True), torch.ones(8, device="cuda")
    loss = (w * x).sum()
    main, side = _two_streams()
    with torch.cuda.stream(side):
        x.data.fill_(3)  # <-
    if right:
        main.wait_stream(side)
    loss.backward()  # <-
    assert w.grad.tolist() == [3] * 8


@finds("stream-race")
def another_thread_has_its_own_stream(right):
    x = torch.ones(8, device="cuda")
    _, side = _two_streams()

    def work():
        with torch.cuda.stream(side):
            x.add_(1)  # <-
        while right and not side.query():
            pass

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert x.sum().item() == 16  # <-


@finds("freed-in-use")
def freed_without_record_stream(right):
    x = torch.ones(8, device="cuda")
    _, side = _two_streams()
    with torch.cuda.stream(side):
        y = x * 2  # <-
    if right:
        x.record_stream(side)
    del x  # <-
    torch.zeros(8, device="cuda")  # <-
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 8


@finds("freed-in-use")
def prefetched_batch_is_reused(right):
    main, side = _two_streams()
    total = torch.zeros(8, device="cuda")
    for step in range(3):
        if right:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            batch = torch.full((8,), step, device="cuda")  # <-
        main.wait_stream(side)
        total += batch  # <-
        del batch  # <-
    assert total.tolist() == [3] * 8


@finds("freed-in-use")
def storage_resized_to_nothing(right):
    x = torch.ones(8, device="cuda")
    main, side = _two_streams()
    with torch.cuda.stream(side):
        y = x * 2  # <-
    if right:
        main.wait_stream(side)
    x.untyped_storage().resize_(0)  # <-
    torch.zeros(8, device="cuda")  # <-
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 8


@finds("unfinished-copy")
def copy_listed_at_once(right):
    x = torch.ones(8, device="cuda").to("cpu", non_blocking=True)  # <-
    if right:
        torch.cuda.current_stream().synchronize()
    assert x.tolist() == [1] * 8  # <-


@finds("unfinished-copy")
def large_copy_summed_at_once(right):
    host = torch.empty(1 << 18, pin_memory=True)
    host.copy_(torch.ones(1 << 18, device="cuda"), non_blocking=True)  # <-
    event = torch.cuda.current_stream().record_event()
    if right:
        event.synchronize()
    assert host.sum() == 1 << 18  # <-


@finds("unfinished-copy")
def one_slot_read_at_once(right):
    losses = torch.zeros(4, pin_memory=True)
    losses[2].copy_(torch.ones((), device="cuda"), non_blocking=True)  # <-
    assert losses[1 if right else 2].item() == (0 if right else 1)  # <-


@finds("unfinished-copy")
def pinned_source_overwritten(right):
    host = torch.ones(8).pin_memory()
    x = host.to("cuda", non_blocking=True)  # <-
    assert host.sum() == 8
    if right:
        torch.cuda.synchronize()
    host.zero_()  # <-
    assert x.tolist() == [1] * 8


@finds("freed-in-use")
def new_tensor_written_on_a_side_stream(right):
    """The example of torch's notes on CUDA."""
    torch.cuda.empty_cache()
    main, side = _two_streams()
    old = torch.ones(100, 100, device="cuda")
    result = old * 2  # <-
    del old
    new = torch.empty(100, 100, device="cuda")
    if right:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        new.fill_(5)  # <-
    torch.cuda.synchronize()
    assert result.sum().item() == 20000


@finds("unfinished-copy")
def slot_read_after_its_neighbour(right):
    slots = torch.zeros(2, 8, pin_memory=True)
    slots[1].copy_(torch.ones(8, device="cuda"), non_blocking=True)  # <-
    assert slots[0].sum() == 0
    if right:
        torch.cuda.synchronize()
    assert slots[1].tolist() == [1] * 8  # <-


@finds("unfinished-copy")
def double_buffer_refilled(right):
    slots, x = torch.zeros(2, 8, pin_memory=True), torch.ones(8, device="cuda")
    x.copy_(slots[0], non_blocking=True)  # <-
    slots[1].fill_(1)
    slots[1 if right else 0].fill_(2)  # <-


@finds("unfinished-copy")
def copy_read_through_numpy(right):
    host = torch.zeros(8, pin_memory=True)
    array = host.numpy()
    host.copy_(torch.ones(8, device="cuda"), non_blocking=True)  # <-
    if right:
        torch.cuda.synchronize()
    assert array[3] == 1  # <-


@finds("unfinished-copy")
def one_slot_overwritten_through_numpy(right):
    host, x = torch.zeros(8, pin_memory=True), torch.ones((), device="cuda")
    x.copy_(host[3], non_blocking=True)  # <-
    host.numpy()[2 if right else 3] = 5
    torch.cuda.synchronize()  # <-


@finds("unfinished-copy")
def only_some_assignments_wait(right):
    x, at = torch.ones(4, device="cuda"), torch.tensor([0, 1]).cuda()
    host = (x * 2).to("cpu", non_blocking=True)  # <-
    x[at if right else x > 0] = 0.0
    x[:0].cpu()
    assert host.tolist() == [2] * 4  # <-


@finds("unfinished-copy")
def an_answer_that_nobody_reads(right):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)  # <-
    event = torch.cuda.current_stream().record_event()
    for _ in range(10):
        event.query()
    while right and not event.query():
        pass
    assert host.tolist() == [1] * 4  # <-


@raises(RuntimeError, "Both events must be completed")
def elapsed_time_needs_a_wait(right):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(200_000_000)
    end.record()
    if right:
        end.synchronize()
    assert start.elapsed_time(end) >= 0


@raises(RuntimeError, "called a synchronizing CUDA operation")
def sync_debug_mode(right):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.sum() if right else x.nonzero()
        torch.cuda.synchronize()  # torch does not tell of this one.
    finally:
        torch.cuda.set_sync_debug_mode("default")


def polling_ends_though_work_is_added():
    x = torch.zeros(1, device="cuda")
    while not torch.cuda.current_stream().query():
        x.add_(1)


def a_finished_slot_is_written_to_a_file():
    slots = torch.zeros(2, 1500, pin_memory=True)
    finished = slots[0].numpy().data
    slots[1].copy_(torch.ones(1500, device="cuda"), non_blocking=True)
    with tempfile.TemporaryFile(buffering=0) as file:
        assert file.write(finished) == 6000


def two_streams_only_read():
    x = torch.ones(8, device="cuda")
    _, side = _two_streams()
    with torch.cuda.stream(side):
        y = x + 1
    z = x + 2
    torch.cuda.synchronize()
    assert (y + z).tolist() == [5] * 8


def order_passes_through_a_third_stream():
    x = torch.ones(8, device="cuda")
    main, first = _two_streams()
    second = torch.cuda.Stream()
    with torch.cuda.stream(first):
        x.add_(1)
    second.wait_stream(first)
    main.wait_stream(second)
    assert x.tolist() == [2] * 8


def pageable_memory_is_copied_at_once():
    host = torch.ones(8)
    x = host.to("cuda", non_blocking=True)
    host.zero_()
    assert host.copy_(x, non_blocking=True).tolist() == [1] * 8


def copies_through_pinned_memory_on_one_stream():
    x = torch.ones(8, device="cuda").to("cpu", non_blocking=True).to("cuda", non_blocking=True)
    assert x.tolist() == [1] * 8


def autograd_across_streams():
    layers = [torch.nn.Linear(4, 4, device="cuda") for _ in range(2)]
    optimizer = torch.optim.SGD([p for layer in layers for p in layer.parameters()], lr=0.1)
    main, side = _two_streams()
    for _ in range(3):
        hidden = layers[0](torch.ones(2, 4, device="cuda"))
        side.wait_stream(main)
        with torch.cuda.stream(side):
            out = layers[1](hidden)
        hidden.record_stream(side)
        main.wait_stream(side)
        out.record_stream(main)
        out.sum().backward()
        assert layers[1].bias.grad.tolist() == [2] * 4
        optimizer.step()
        optimizer.zero_grad()
