//! A worker's rails, and the messages that wait for a buffer on them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::rail::{LinkId, MessageBuffer, NoBuffer, Rail};
use crate::request::{Payload, Port};
use crate::wire::{Body, HEAD_BYTES, Head};

/// A link that has this many messages waiting is not being read, and gets no more.
const MAX_WAITING: usize = 1 << 16;

pub(super) struct Ports {
    pub rails: Vec<Box<dyn Rail>>,
    worker: usize,
    waiting: FxHashMap<Port, VecDeque<(Head, Option<Payload>)>>,
}

impl Ports {
    pub fn new(worker: usize, rails: Vec<Box<dyn Rail>>) -> Self {
        Self { rails, worker, waiting: FxHashMap::default() }
    }

    pub fn port(&self, place: usize, link: LinkId) -> Port {
        Port { worker: self.worker, place, link }
    }

    #[inline]
    pub fn rail(&mut self, port: Port) -> &mut dyn Rail {
        &mut *self.rails[port.place]
    }

    /// A buffer for a head and `tail` more bytes.
    pub fn reserve(&mut self, port: Port, tail: usize) -> Result<MessageBuffer, NoBuffer> {
        self.rail(port).reserve(port.link, HEAD_BYTES + tail)
    }

    pub fn send(&mut self, port: Port, head: &Head, mut buffer: MessageBuffer) {
        buffer.bytes_mut()[..HEAD_BYTES].copy_from_slice(&head.encode());
        self.rail(port).send(port.link, buffer);
    }

    /// Sends a message now, or as soon as there is a buffer.
    pub fn send_or_queue(&mut self, port: Port, head: Head, tail: Option<Payload>) {
        if self.waiting.contains_key(&port) || !self.try_send(port, &head, tail.as_ref()) {
            let waiting = self.waiting.entry(port).or_default();
            if waiting.len() < MAX_WAITING {
                waiting.push_back((head, tail));
            }
        }
    }

    fn try_send(&mut self, port: Port, head: &Head, tail: Option<&Payload>) -> bool {
        let tail = tail.map_or(&[][..], |tail| &tail.note[tail.range.clone()]);
        match self.reserve(port, tail.len()) {
            Ok(mut buffer) => {
                buffer.bytes_mut()[HEAD_BYTES..].copy_from_slice(tail);
                // Messages may be reordered, but a notification's fragment that overtakes has to be
                // resent.
                buffer.keeps_order = matches!(head.body, Body::Note(_));
                self.send(port, head, buffer);
            }
            Err(NoBuffer::Closed) => {}
            Err(NoBuffer::Busy) => return false,
        }
        true
    }

    pub fn is_busy(&self, port: Port) -> bool {
        self.rails[port.place].is_busy(port.link) || self.waiting.contains_key(&port)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn close(&mut self, port: Port) {
        self.waiting.remove(&port);
        self.rail(port).close(port.link);
    }

    /// Sends the waiting messages and flushes the rails, at the end of a turn.
    #[inline]
    pub fn flush(&mut self) {
        if self.has_waiting() {
            self.send_waiting();
        }
        self.rails.iter_mut().for_each(|rail| rail.flush());
    }

    #[cold]
    fn send_waiting(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&port, messages| {
            while let Some((head, tail)) = messages.front()
                && self.try_send(port, head, tail.as_ref())
            {
                messages.pop_front();
            }
            !messages.is_empty()
        });
        self.waiting = waiting;
    }
}
