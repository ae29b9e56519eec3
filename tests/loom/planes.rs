//! Callers, a worker's thread, the control thread and closing, together. Every request has to end.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::sync::atomic::AtomicBool;
use loom::sync::mpsc::{self, Receiver};
use loom::thread::{self, JoinHandle};

use crate::handover::planes::{Effort, Planes, WakeSet};
use crate::handover::slot::Runner;
use crate::model;
use crate::parts::{Control, ControlEvent, End, Request, Worker};
use crate::sys::time::Nanos;

const FOR_EVER: Duration = Duration::from_secs(3600);

/// Its count is the standard library's, which adds no interleavings.
#[derive(Clone)]
struct Engine(std::sync::Arc<(Planes, AtomicBool)>);

impl std::ops::Deref for Engine {
    type Target = Planes;

    fn deref(&self) -> &Planes {
        &self.0.0
    }
}

impl Engine {
    fn new() -> Self {
        let planes = Planes::new(Control::default(), [Worker::default()].into_iter()).unwrap();
        Self((planes, AtomicBool::new(false)).into())
    }

    fn spawn(&self, work: impl FnOnce(Self) + 'static) -> JoinHandle<()> {
        let engine = self.clone();
        thread::spawn(move || work(engine))
    }

    fn turn(&self, runner: Runner) -> Option<bool> {
        let mut to_wake = WakeSet::default();
        let turn = self.take_turn(0, runner, Effort::Full, Nanos::now(), &mut to_wake);
        self.wake(to_wake);
        turn
    }

    fn worker_thread(self) {
        while !self.0.1.load(SeqCst) {
            match self.turn(Runner::Thread(1)) {
                Some(true) => {}
                Some(false) => drop(self.slots[0].sleep(&mut Vec::new(), |_| FOR_EVER)),
                None => thread::yield_now(),
            }
        }
    }

    fn control_thread(self) {
        while !self.0.1.load(SeqCst) {
            self.wake(self.send(ControlEvent::Tick, Nanos::now()));
            self.sleep_until_due(FOR_EVER);
        }
    }

    fn post(&self, request: Request) {
        self.submit(0, request, Nanos::now());
    }

    fn end_threads(&self, threads: impl IntoIterator<Item = JoinHandle<()>>) {
        self.0.1.store(true, SeqCst);
        self.slots[0].thread.interrupt();
        self.control_thread.interrupt();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

fn request(needs_copy: bool, meets_fault: bool) -> (Request, Receiver<End>) {
    let (end, ended) = mpsc::channel();
    (Request { end, needs_copy, meets_fault }, ended)
}

#[test]
fn a_request_ends_whoever_holds_its_worker() {
    for (needs_copy, meets_fault) in [(false, false), (true, false), (false, true), (true, true)] {
        model(3, move || {
            let (engine, (request, ended)) = (Engine::new(), request(needs_copy, meets_fault));
            let worker = engine.spawn(Engine::worker_thread);
            engine.post(request);
            assert_eq!(ended.recv(), Ok(End::Done));
            engine.end_threads([worker]);
        });
    }
}

#[test]
fn requests_on_the_fast_path_and_through_the_control_plane_both_end() {
    model(2, || {
        let (engine, (fast, fast_ended), (slow, slow_ended)) =
            (Engine::new(), request(true, true), request(false, false));
        let worker = engine.spawn(Engine::worker_thread);
        let caller = engine
            .spawn(|engine| engine.wake(engine.send(ControlEvent::Start(slow), Nanos::now())));
        engine.post(fast);
        assert_eq!([fast_ended.recv(), slow_ended.recv()], [Ok(End::Done), Ok(End::Done)]);
        engine.end_threads([worker, caller]);
    });
}

#[test]
fn a_caller_that_polls_once_leaves_no_input_behind() {
    model(2, || {
        let (engine, (request, ended)) = (Engine::new(), request(true, false));
        let threads =
            [engine.spawn(Engine::worker_thread), engine.spawn(|it| _ = it.turn(Runner::Caller))];
        engine.post(request);
        assert_eq!(ended.recv(), Ok(End::Done));
        engine.end_threads(threads);
    });
}

/// This is the way of `post_after`, whose event comes from a GPU runtime's thread.
#[test]
fn an_event_that_is_left_to_the_control_thread_wakes_it() {
    model(2, || {
        let (engine, (request, ended)) = (Engine::new(), request(false, false));
        let threads = [engine.spawn(Engine::worker_thread), engine.spawn(Engine::control_thread)];
        engine.send_by_control_thread(ControlEvent::Start(request));
        engine.wake(engine.with_control(|_| ()).1);
        assert_eq!(ended.recv(), Ok(End::Done));
        engine.end_threads(threads);
    });
}

#[test]
fn a_new_deadline_wakes_the_control_thread() {
    model(4, || {
        let engine = Engine::new();
        let control = engine.spawn(|engine| {
            while !engine.take_needs_watching() {
                engine.sleep_until_due(FOR_EVER);
            }
        });
        engine.wake(engine.with_control(|control| control.has_deadline = true).1);
        control.join().unwrap();
    });
}

#[test]
fn a_request_that_meets_closing_ends_and_its_copy_is_waited_for() {
    for meets_fault in [false, true] {
        model(4, move || {
            let (engine, (request, ended)) = (Engine::new(), request(true, meets_fault));
            let caller = engine.spawn(|engine| engine.post(request));
            engine.wake(engine.with_control(|control| control.is_closing = true).1);
            assert!(engine.take_worker(0).is_some_and(|worker| !worker.has_work()));
            engine.close_control();
            caller.join().unwrap();
            assert!(ended.try_recv().is_ok());
        });
    }
}
