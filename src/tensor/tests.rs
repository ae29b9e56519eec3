//! Views and lists of pairs, through an engine that is its own peer.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::*;
use crate::engine::{Engine, HostBuffer, Peer, Transfer, wait_all};
use crate::error::Error;
use crate::plan::Operation;
use crate::settings::Settings;

fn shm() -> Settings {
    Settings { provider: Some("shm".into()), ..Settings::default() }
}

fn vector(bytes: &[u8]) -> (Arc<HostBuffer>, Tensor) {
    let memory = Arc::new(HostBuffer::new(bytes.len()).unwrap());
    memory.write(0, bytes).unwrap();
    (memory.clone(), Tensor::new(memory, 0, DType::UINT8, &[bytes.len()]).unwrap())
}

#[test]
fn a_tensor_has_to_lie_in_its_memory() {
    let (memory, _) = vector(&[0; 64]);
    assert!(Tensor::new(memory.clone(), 0, DType::FLOAT32, &[4, 4]).is_ok());
    assert!(Tensor::new(memory.clone(), 1, DType::FLOAT32, &[4, 4]).is_err());
    assert!(Tensor::new(memory.clone(), 0, DType::UINT8, &[1 << 40, 1 << 40, 1 << 40]).is_err());
    assert!(Tensor::strided(memory.clone(), 3, DType::UINT8, &[4], &[-1]).is_ok());
    assert!(Tensor::strided(memory.clone(), 2, DType::UINT8, &[4], &[-1]).is_err());
    assert!(Tensor::strided(memory, 0, DType::UINT8, &[4], &[]).is_err());
}

#[test]
fn slices_are_clipped_as_in_numpy() {
    let (_, tensor) = vector(&[0; 10]);
    let slice = |start, stop, step| {
        let view = tensor.index(&[Index::Slice { start, stop, step }]).unwrap();
        (view.layout.offset - tensor.layout.offset, view.layout.dimensions[0])
    };
    assert_eq!(slice(None, None, -3), (9, (4, -3)));
    assert_eq!(slice(Some(-4), Some(99), 2), (6, (2, 2)));
    assert_eq!(slice(Some(isize::MIN), Some(isize::MAX), isize::MAX), (0, (1, 1)));
    assert_eq!(slice(Some(2), Some(5), isize::MIN), (0, (0, 1)));
    assert!(matches!(tensor.index(&[Index::At(10)]), Err(Error::IndexOutOfRange { .. })));
}

#[test]
fn pairs_of_several_registrations_move_in_one_transfer() {
    let engine = Engine::new("pairs", shm()).unwrap();
    let peer = engine.add_peer(&engine.metadata()).unwrap();
    let (memory, tensors): (Vec<_>, Vec<_>) =
        [b"abcd", b"efgh", b"....", b"...."].map(|it| vector(it)).into_iter().unzip();
    let register = |it| Tensors::register(&engine, [("t", it)]).unwrap();
    let ours: Vec<_> = tensors.into_iter().map(register).collect();
    let load = |it: &Tensors| RemoteTensors::load(&peer, &it.metadata().unwrap()).unwrap();
    let theirs: Vec<_> = ours.iter().map(load).collect();

    let pairs = [(&ours[0], &theirs[3]), (&ours[1], &theirs[2])];
    let transfer = prepare(&peer, Operation::Write, &pairs, None).unwrap();
    let unposted = prepare(&peer, Operation::Write, &[], None).unwrap();
    transfer.post(Some(b"both")).unwrap();
    let outcome = wait_all([&unposted, &transfer], Duration::MAX);
    assert!(matches!(outcome, Poll::Ready(Err(Error::NotPosted))));
    let mut landed = [[0; 4]; 2];
    (0..2).for_each(|at| memory[2 + at].read(0, &mut landed[at]).unwrap());
    assert_eq!(landed, [*b"efgh", *b"abcd"]);
    assert_eq!(engine.wait_for_notifications(Duration::from_secs(60)).unwrap().len(), 1);

    let circular = [(&ours[0], &theirs[1]), (&ours[1], &theirs[0])];
    let refused = prepare(&peer, Operation::Write, &circular, None);
    assert!(matches!(refused, Err(Error::InvalidArgument(_))));
    ours[1].close();
    assert!(matches!(prepare(&peer, Operation::Write, &pairs, None), Err(Error::TensorsClosed)));
}

/// An engine, its peer, and 64 x 64 bytes that it has transposed.
struct Transposed {
    engine: Engine,
    peer: Peer,
    ours: Tensors,
    theirs: RemoteTensors,
    _offered: Tensors,
}

impl Transposed {
    fn new(target: &Engine) -> Self {
        let engine = Engine::new("reader", shm()).unwrap();
        let peer = engine.add_peer(&target.metadata()).unwrap();
        let matrix = |engine, strides: [isize; 2]| {
            let memory = Arc::new(HostBuffer::new(4096).unwrap());
            let tensor = Tensor::strided(memory, 0, DType::UINT8, &[64, 64], &strides).unwrap();
            Tensors::register(engine, [("w", tensor)]).unwrap()
        };
        let (ours, _offered) = (matrix(&engine, [1, 64]), matrix(target, [64, 1]));
        let theirs = RemoteTensors::load(&peer, &_offered.metadata().unwrap()).unwrap();
        Self { engine, peer, ours, theirs, _offered }
    }

    fn start(&self, count: usize) -> Vec<Transfer> {
        let one = |_| prepare(&self.peer, Operation::Read, &[(&self.ours, &self.theirs)], None);
        let all: Vec<_> = (0..count).map(one).map(Result::unwrap).collect();
        assert!(all.iter().all(|it| it.pieces() == 1 && it.post(Some(b"read")).is_ok()));
        all
    }
}

#[test]
fn transposing_transfers_end_with_whatever_they_need() {
    let target = Engine::new("target", shm()).unwrap();
    for lost in ["transfer", "tensors", "peer", "engine"] {
        let it = Transposed::new(&target);
        let (transfers, Transposed { engine, peer, ours, _offered, .. }) = (it.start(200), it);
        match lost {
            "transfer" => transfers.iter().for_each(Transfer::cancel),
            "tensors" => ours.close(),
            "peer" => drop(peer),
            _ => drop(engine),
        }
        for transfer in &transfers {
            let outcome = transfer.wait_for(Duration::from_secs(60));
            assert!(
                matches!(outcome, Poll::Ready(Ok(()) | Err(Error::Cancelled(_) | Error::Closed))),
                "{lost}: {outcome:?}"
            );
        }
        let again = transfers[0].post(None).and_then(|()| transfers[0].wait());
        assert_eq!(again.is_ok(), lost == "transfer", "{lost}: {again:?}");
    }
}
