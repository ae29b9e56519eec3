//! Views and lists of pairs, through an engine that is its own peer.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::*;
use crate::engine::{Engine, HostBuffer, wait_all};
use crate::error::Error;
use crate::plan::Operation;
use crate::settings::Settings;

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
    let settings = Settings { provider: Some("shm".into()), ..Settings::default() };
    let engine = Engine::new("pairs", settings).unwrap();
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
