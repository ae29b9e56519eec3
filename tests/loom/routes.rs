//! What the control plane takes away while callers and workers use it.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use crate::request::in_flight::InFlightCount;
use crate::request::routes::PublishedRoutes;

#[test]
fn a_request_never_mixes_generations_nor_outlasts_its_lease() {
    struct Peer(PublishedRoutes, UnsafeCell<u64>);
    // SAFETY: loom fails the test on any access to the cell that the routes do not order.
    unsafe impl Sync for Peer {}

    loom::model(|| {
        let peer = Arc::new(Peer(PublishedRoutes::new(1, 1), UnsafeCell::new(1)));
        peer.0.publish(1, |_| 1);
        let ours = peer.clone();
        let caller = thread::spawn(move || {
            if let Some(admission) = ours.0.enter(1, 8) {
                // SAFETY: see above.
                let lease = ours.1.with(|lease| unsafe { *lease });
                assert_eq!([admission.opening, admission.generation], [lease; 2]);
                ours.0.exit();
            }
        });
        peer.0.withdraw(2);
        if !peer.0.is_draining() {
            // SAFETY: see above.
            peer.1.with_mut(|lease| unsafe { *lease = 2 });
            peer.0.publish(1, |_| 2);
        }
        caller.join().unwrap();
        assert_eq!(peer.0.in_flight(), 0);
    });
}

#[test]
fn no_copy_touches_a_region_whose_count_is_drained() {
    struct Region(InFlightCount, UnsafeCell<u8>);
    // SAFETY: loom fails the test on any access to the cell that the count does not order.
    unsafe impl Sync for Region {}

    loom::model(|| {
        let region = Arc::new(Region(InFlightCount::default(), UnsafeCell::new(0)));
        let copy = |region: Arc<Region>| {
            thread::spawn(move || {
                if region.0.enter() {
                    region.1.with(|_| ());
                    region.0.exit();
                }
            })
        };
        let copies = [copy(region.clone()), copy(region.clone())];
        region.0.close();
        if region.0.is_drained() {
            region.1.with_mut(|_| ());
        }
        copies.into_iter().for_each(|copy| copy.join().unwrap());
        assert!(region.0.is_drained() && !region.0.enter());
    });
}
