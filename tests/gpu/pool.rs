//! Layer 4: budgets, and frees that follow a stream.

use std::sync::Arc;

use slingrail::vmm::{Budget, Pool, Stream};
use slingrail::{Device, DeviceBuffer, DeviceError, Memory};

use crate::rig::{self, Outcome, Simulator, StreamBlocker, assert_holds, assert_refused, pattern};

rig::tests![
    blocks_are_distinct_and_keep_their_bytes,
    an_empty_block_costs_nothing,
    the_pool_names_its_stream_and_device,
    a_borrowed_stream_outlives_the_pool,
    a_fraction_is_a_share_of_the_device,
    a_fraction_outside_0_to_1_is_refused,
    live_blocks_are_bounded_by_the_budget,
    a_free_waits_for_the_stream_but_its_caller_does_not,
    a_plain_drop_frees_too,
    a_pending_block_is_reused_at_its_address,
    a_write_in_flight_lands_before_the_next_owners,
    frees_complete_in_their_order,
    a_shared_block_is_neither_freed_nor_reused,
    a_full_budget_waits_for_pending_blocks,
    a_waiting_allocation_holds_up_no_free,
    a_full_device_waits_for_pending_blocks,
    a_drop_waits_for_pending_frees,
    threads_share_a_pool,
    two_devices_have_separate_pools,
    nothing_is_recorded_into_a_capture,
];

fn pool_of(granules: usize) -> Outcome<(Pool, usize)> {
    let (device, granule) = rig::vmm_gpu()?;
    let budget = Budget::Bytes(granules * granule);
    Ok((Pool::new(&Stream::new(&device)?, budget)?, granule))
}

fn settle(pool: &Pool) -> Outcome {
    pool.reclaim()?;
    pool.stream().synchronize()?;
    Ok(pool.reclaim()?)
}

fn blocks_are_distinct_and_keep_their_bytes() -> Outcome {
    let (pool, granule) = pool_of(8)?;
    let sizes = [1, 1000, granule, granule + 1];
    let blocks = sizes.map(|size| pool.allocate(size).unwrap());
    assert_eq!(blocks.each_ref().map(Memory::size), sizes);
    assert_eq!((pool.used(), pool.pending()), (5 * granule, 0));
    for (seed, block) in (0..).zip(&blocks) {
        block.write(0, &pattern(seed, block.size()))?;
    }
    for (seed, block) in (0..).zip(&blocks) {
        assert_holds!(block, 0, &pattern(seed, block.size()));
    }
    Ok(())
}

fn an_empty_block_costs_nothing() -> Outcome {
    let (pool, _) = pool_of(0)?;
    let block = pool.allocate(0)?;
    assert_eq!((block.address(), block.size()), (0, 0));
    pool.free(block)?;
    assert_eq!((pool.used(), pool.pending()), (0, 0));
    Ok(())
}

fn the_pool_names_its_stream_and_device() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let pool = Pool::new(&stream, Budget::Bytes(usize::MAX))?;
    assert_eq!(pool.stream().as_raw(), stream.as_raw());
    assert_eq!((pool.device(), pool.budget()), (stream.device(), usize::MAX));
    assert_eq!(pool.allocate(1)?.device(), stream.device());
    Ok(())
}

fn a_borrowed_stream_outlives_the_pool() -> Outcome {
    let own = Stream::new(&rig::gpu()?)?;
    for raw in [own.as_raw(), std::ptr::null_mut()] {
        // SAFETY: both streams outlive the pool.
        let borrowed = unsafe { Stream::from_raw(own.device(), raw) };
        let pool = Pool::new(&borrowed, Budget::Fraction(1.0))?;
        pool.free(pool.allocate(1)?)?;
        settle(&pool)?;
        assert_eq!(pool.used(), 0);
    }
    Ok(own.synchronize()?)
}

fn a_fraction_is_a_share_of_the_device() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let total = crate::private::twin(stream.device()).enter(|driver| driver.total_memory())?;
    for (share, bytes) in [(0.0, 0), (0.25, total / 4), (1.0, total)] {
        assert_eq!(Pool::new(&stream, Budget::Fraction(share))?.budget(), bytes);
    }
    Ok(())
}

fn a_fraction_outside_0_to_1_is_refused() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    for share in [-0.01, 1.01, 80.0, f64::NAN, f64::INFINITY] {
        assert_refused(Pool::new(&stream, Budget::Fraction(share)), "from 0 to 1");
    }
    Ok(())
}

fn live_blocks_are_bounded_by_the_budget() -> Outcome {
    let (pool, granule) = pool_of(3)?;
    let _live = pool.allocate(2 * granule)?;
    let expected =
        DeviceError::OverBudget { requested: 2 * granule, used: 2 * granule, budget: 3 * granule };
    assert_eq!(pool.allocate(granule + 1).err(), Some(expected));
    assert_refused(pool.allocate(usize::MAX), "can be addressed");
    let _last = pool.allocate(granule)?;
    assert_eq!(pool.used(), pool.budget());
    Ok(())
}

fn a_free_waits_for_the_stream_but_its_caller_does_not() -> Outcome {
    let (pool, granule) = pool_of(1)?;
    let block = pool.allocate(1)?;
    let (address, blocker) = (block.address(), StreamBlocker::on(pool.stream()));
    pool.free(block)?;
    pool.reclaim()?;
    assert_eq!((pool.used(), pool.pending()), (granule, granule));
    assert_eq!(Device::of(address)?.as_ref(), Some(pool.device()));
    blocker.release();
    settle(&pool)?;
    assert_eq!((pool.used(), Device::of(address)?), (0, None));
    Ok(())
}

fn a_plain_drop_frees_too() -> Outcome {
    let (pool, granule) = pool_of(1)?;
    drop(pool.allocate(1)?);
    assert_eq!(pool.pending(), granule);
    settle(&pool)?;
    assert_eq!(pool.used(), 0);
    Ok(())
}

fn a_pending_block_is_reused_at_its_address() -> Outcome {
    let (pool, granule) = pool_of(3)?;
    let (small, large) = (pool.allocate(granule)?, pool.allocate(2 * granule)?);
    let addresses = [large.address(), small.address()];
    let blocker = StreamBlocker::on(pool.stream());
    pool.free(small)?;
    pool.free(large)?;
    let again = [pool.allocate(granule + 1)?, pool.allocate(1)?];
    blocker.release();
    assert_eq!(again.each_ref().map(Memory::address), addresses);
    // The old frees must not take the blocks from their new owners.
    settle(&pool)?;
    assert_eq!((pool.used(), pool.pending()), (3 * granule, 0));
    Ok(again[1].write(0, b"x")?)
}

fn a_write_in_flight_lands_before_the_next_owners() -> Outcome {
    let (pool, _) = pool_of(1)?;
    let (block, source) = (pool.allocate(8)?, DeviceBuffer::new(pool.device(), 8)?);
    source.write(0, b"11111111")?;
    let blocker = StreamBlocker::on(pool.stream());
    // SAFETY: the pool keeps the block until the stream has passed, and the read below waits.
    unsafe { pool.stream().copy(block.address(), source.address(), 8) }?;
    pool.free(block)?;
    pool.reclaim()?;
    let next = pool.allocate(8)?;
    blocker.release_during(|| next.write(0, b"2222"))?;
    assert_holds!(next, 0, b"22221111");
    Ok(())
}

fn frees_complete_in_their_order() -> Outcome {
    let (pool, granule) = pool_of(100)?;
    let mut blocks: Vec<_> = (0..100).map(|_| pool.allocate(1).unwrap()).collect();
    let blocker = StreamBlocker::on(pool.stream());
    blocks.drain(..60).try_for_each(|block| pool.free(block))?;
    assert_eq!(pool.pending(), 60 * granule);
    blocker.release();
    pool.stream().synchronize()?;
    let blocker = StreamBlocker::on(pool.stream());
    blocks.into_iter().try_for_each(|block| pool.free(block))?;
    pool.reclaim()?;
    assert_eq!(pool.used(), 40 * granule);
    blocker.release();
    settle(&pool)?;
    assert_eq!(pool.used(), 0);
    Ok(())
}

fn a_shared_block_is_neither_freed_nor_reused() -> Outcome {
    let (pool, granule) = pool_of(1)?;
    let block = Arc::new(pool.allocate(9)?);
    block.write(0, b"in flight")?;
    let registered = block.clone();
    pool.free(block)?;
    settle(&pool)?;
    assert_eq!((pool.used(), pool.pending()), (granule, 0));
    assert_refused(pool.allocate(9), "free or deregister");
    assert_holds!(registered, 0, b"in flight");
    let address = registered.address();
    drop(registered);
    assert_eq!(pool.allocate(9)?.address(), address);
    Ok(())
}

fn a_full_budget_waits_for_pending_blocks() -> Outcome {
    let (pool, granule) = pool_of(2)?;
    let (block, blocker) = (pool.allocate(granule)?, StreamBlocker::on(pool.stream()));
    pool.free(block)?;
    let _larger = blocker.release_during(|| pool.allocate(2 * granule))?;
    assert_eq!((pool.used(), pool.pending()), (2 * granule, 0));
    Ok(())
}

fn a_waiting_allocation_holds_up_no_free() -> Outcome {
    let (pool, granule) = pool_of(3)?;
    let (first, second) = (pool.allocate(1)?, pool.allocate(1)?);
    let blocker = StreamBlocker::on(pool.stream());
    pool.free(first)?;
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| pool.allocate(2 * granule));
        std::thread::sleep(StreamBlocker::MOMENT);
        pool.free(second)?;
        blocker.release();
        assert_eq!(waiting.join().unwrap()?.size(), 2 * granule);
        Ok(())
    })
}

fn a_full_device_waits_for_pending_blocks() -> Outcome {
    let simulator = Simulator::find()?;
    let (pool, granule) = pool_of(8)?;
    let (block, blocker) = (pool.allocate(granule)?, StreamBlocker::on(pool.stream()));
    pool.free(block)?;
    simulator.fail(Some(c"hipMemCreate"), 1, Simulator::OUT_OF_MEMORY);
    let _larger = blocker.release_during(|| pool.allocate(2 * granule))?;
    assert_eq!(pool.used(), 2 * granule);
    Ok(())
}

fn a_drop_waits_for_pending_frees() -> Outcome {
    let (pool, _) = pool_of(1)?;
    let (block, copy) = (pool.allocate(4)?, DeviceBuffer::new(pool.device(), 4)?);
    block.write(0, b"late")?;
    let (address, blocker) = (block.address(), StreamBlocker::on(pool.stream()));
    // SAFETY: the pool's drop waits for the stream.
    unsafe { pool.stream().copy(copy.address(), address, 4) }?;
    pool.free(block)?;
    blocker.release_during(|| drop(pool));
    assert_holds!(copy, 0, b"late");
    assert_eq!(Device::of(address)?, None);
    Ok(())
}

fn threads_share_a_pool() -> Outcome {
    let (pool, granule) = pool_of(12)?;
    let churn = |seed: u64| -> Outcome {
        for round in 0..30 {
            let block = pool.allocate((1 + round % 3) * granule)?;
            block.write(0, &pattern(seed, 64))?;
            assert!(pool.used() <= pool.budget());
            assert_holds!(block, 0, &pattern(seed, 64));
            pool.free(block)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || churn(seed)));
        threads.into_iter().try_for_each(|one| one.join().unwrap())
    })?;
    settle(&pool)?;
    assert_eq!(pool.used(), 0);
    Ok(())
}

fn two_devices_have_separate_pools() -> Outcome {
    let ((stalled, granule), (_, second)) = (pool_of(1)?, rig::two_gpus()?);
    let running = Pool::new(&Stream::new(&second)?, Budget::Bytes(granule))?;
    let (here, there) = (stalled.allocate(4)?, running.allocate(4)?);
    assert_eq!(Device::of(there.address())?, Some(second));
    here.write(0, b"here")?;
    there.write(0, b"away")?;
    assert_holds!(here, 0, b"here");
    let blocker = StreamBlocker::on(stalled.stream());
    stalled.free(here)?;
    // A block goes home, whichever pool is asked.
    stalled.free(there)?;
    settle(&running)?;
    stalled.reclaim()?;
    assert_eq!((stalled.used(), running.used()), (granule, 0));
    blocker.release();
    Ok(())
}

fn nothing_is_recorded_into_a_capture() -> Outcome {
    let simulator = Simulator::find()?;
    let (pool, granule) = pool_of(2)?;
    let block = pool.allocate(1)?;
    simulator.set_stream_capturing(pool.stream(), true);
    assert_refused(block.write(0, b"x"), "end the capture");
    let marks = simulator.counting(["hipStreamWriteValue64"], || pool.free(block))?;
    assert_eq!(marks, [0]);
    assert_refused(pool.allocate(2 * granule), "end the capture");
    simulator.set_stream_capturing(pool.stream(), false);
    assert_eq!(pool.allocate(2 * granule)?.size(), 2 * granule);
    Ok(())
}
