//! A target with a thousand peers, on the simulated cxi. It takes every node, so it runs alone.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use slingrail::Operation::Read;
use slingrail::{Engine, Error, Settings};

use crate::rig::Kind::Host;
use crate::rig::child::{self, Child, Role};
use crate::rig::{self, Area, KIB, Remote, Way, eventually};

rig::tests![a_target_of_a_thousand_peers_is_paused_loses_a_third_and_is_restarted];

pub const PEERS: Role = ("peers", be_peers);

const PROCESSES: usize = 24;
const PEERS_OF_A_PROCESS: usize = 42;
/// More than a window.
const BURST: u32 = 40;

/// What each peer of a process does.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Removes the target, and loads this one.
    Load([Vec<u8>; 2]),
    /// Sends the notifications of these numbers.
    Notify(std::ops::Range<u32>),
    /// Reads from the target, with a notification of this number. The answer has each outcome.
    Read(u32),
    /// Sends empty notifications until one fails, since earlier ones were lost.
    AwaitLoss,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Outcome {
    Done,
    Stalled,
    Other(String),
}

fn note(peer: usize, number: u32) -> Vec<u8> {
    [(peer as u32).to_le_bytes(), number.to_le_bytes()].concat()
}

fn be_peers() {
    // SAFETY: the call takes no pointer. On a real machine the target has cores to itself.
    unsafe { libc::nice(19) };
    let first: usize = child::requests().next().unwrap();
    let start = |peer: usize| {
        let mut settings: Settings = rig::settings(&[("timeout", "10s")]);
        (settings.nics, settings.progress_thread) = (vec![format!("cxi{}", peer % 4)], false);
        let engine = Engine::new(&peer.to_string(), settings).unwrap();
        (peer, None::<Way>, Area::new(&engine, Host, 4 * KIB), engine)
    };
    let mut peers: Vec<_> = (first..first + PEERS_OF_A_PROCESS).map(start).collect();
    child::answer(());
    for request in child::requests() {
        let mut reads = Vec::new();
        for (peer, way, here, engine) in &mut peers {
            match (&request, &*way) {
                (Request::Load([target, region]), _) => {
                    *way = Some(Way::load(engine, target, region))
                }
                (Request::Notify(numbers), Some(way)) => numbers
                    .clone()
                    .for_each(|number| way.peer.notify(&note(*peer, number)).unwrap()),
                (Request::Read(number), Some(way)) => {
                    reads.push(way.start(Read, here, Some(&note(*peer, *number))))
                }
                (Request::AwaitLoss, Some(way)) => eventually("the loss was reported", || {
                    matches!(way.peer.notify(b""), Err(Error::PeerLost { .. }))
                }),
                (_, None) => unreachable!("no target is loaded"),
            }
        }
        let outcomes = reads.iter().map(|read| match read.wait() {
            Ok(()) => Outcome::Done,
            Err(Error::Stalled { .. }) => Outcome::Stalled,
            Err(error) => Outcome::Other(error.to_string()),
        });
        child::answer(Vec::from_iter(outcomes));
    }
}

fn ask_all(processes: &mut [Child], request: Request) -> Vec<Outcome> {
    processes.iter().for_each(|process| process.send(&request));
    processes.iter_mut().flat_map(|process| process.answer::<Vec<_>>()).collect()
}

#[track_caller]
fn assert_all(processes: &mut [Child], request: Request, expected: Outcome) {
    let outcomes = ask_all(processes, request);
    let others: Vec<_> = outcomes.iter().filter(|&outcome| *outcome != expected).collect();
    assert!(others.is_empty(), "{} ended otherwise, such as {:?}", others.len(), others[0]);
    assert_eq!(outcomes.len(), processes.len() * PEERS_OF_A_PROCESS);
}

/// The numbers of each peer's notifications, as they arrived.
fn by_peer(notes: Vec<Vec<u8>>) -> HashMap<usize, Vec<u32>> {
    let mut arrived = HashMap::<_, Vec<_>>::new();
    for note in notes {
        let [peer, number] =
            [0, 4].map(|at| u32::from_le_bytes(note[at..][..4].try_into().unwrap()));
        arrived.entry(peer as usize).or_default().push(number);
    }
    arrived
}

fn a_target_of_a_thousand_peers_is_paused_loses_a_third_and_is_restarted() {
    let start = |process: usize| {
        let child = Child::start(PEERS, &[("SIM_CXI_NODE", &(process % 7 + 1).to_string())]);
        child.send(&(process * PEERS_OF_A_PROCESS));
        child
    };
    let mut processes: Vec<_> = (0..PROCESSES).map(start).collect();
    processes.iter_mut().for_each(Child::answer::<()>);
    let start_target = || Remote::with(Host, 4 * KIB, &[("SIM_CXI_NODE", "0")]);
    let (mut target, everyone) = (start_target(), PROCESSES * PEERS_OF_A_PROCESS);
    assert!(everyone >= 1000);
    ask_all(&mut processes, Request::Load(target.metadata.clone()));
    assert_all(&mut processes, Request::Read(0), Outcome::Done);
    assert_eq!(
        by_peer(target.collect(everyone)),
        HashMap::from_iter((0..everyone).map(|peer| (peer, vec![0])))
    );

    // The reads end at the timeout, since their notifications come after those that wait.
    target.suspend();
    ask_all(&mut processes, Request::Notify(1..1 + BURST));
    processes.truncate(PROCESSES * 2 / 3);
    assert_all(&mut processes, Request::Read(1 + BURST), Outcome::Stalled);
    target.resume();
    let (survivors, last) = (processes.len() * PEERS_OF_A_PROCESS, 2 + BURST);
    let mut notes = Vec::new();
    let mut missing = HashSet::<_>::from_iter((0..survivors).map(|peer| note(peer, BURST)));
    while !missing.is_empty() {
        let new = target.collect(1);
        new.iter().for_each(|note| _ = missing.remove(note));
        notes.extend(new);
    }
    assert_all(&mut processes, Request::Read(last), Outcome::Done);
    let mut arrived = by_peer([notes, target.notifications()].concat());
    for peer in 0..everyone {
        let numbers = arrived.remove(&peer).unwrap_or_default();
        assert!(numbers.is_sorted_by(|a, b| a < b), "peer {peer}: {numbers:?}");
        let is_owed = |number| (1..1 + BURST).contains(number) || *number == last;
        let owed = numbers.iter().filter(|&number| is_owed(number)).count();
        assert!(peer >= survivors || owed == BURST as usize + 1, "peer {peer}: {numbers:?}");
    }

    target.suspend();
    ask_all(&mut processes, Request::Notify(100..100 + BURST));
    drop(target);
    let mut target = start_target();
    ask_all(&mut processes, Request::AwaitLoss);
    ask_all(&mut processes, Request::Load(target.metadata.clone()));
    assert_all(&mut processes, Request::Read(200), Outcome::Done);
    assert_eq!(
        by_peer(target.notifications()),
        HashMap::from_iter((0..survivors).map(|peer| (peer, vec![200])))
    );
}
