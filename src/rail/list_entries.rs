//! Shares a NIC's list entries between the processes of a node.
//!
//! cxi aborts a process whose receive finds no entry, and up to SHS 14.0.0 it registers nothing
//! more once they have run out. The free count cannot be queried, so our processes keep it. A
//! process claims a block of entries by binding an abstract socket named after the block. That
//! needs no file, ends with the process, and is visible to all users of the NIC, who share its
//! network namespace.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::sys::descriptors::Claim;
use crate::sys::fork::{self, PerProcess};
use crate::sys::sync::lock;

const BLOCK: usize = 128;
/// How long to wait before searching again after no block was free.
const FULL_FOR: Duration = Duration::from_millis(100);

/// This process's accounts, by NIC.
static ACCOUNTS: PerProcess<Mutex<BTreeMap<String, Weak<Mutex<Account>>>>> = PerProcess::new();

struct Account {
    nic: String,
    /// How many blocks there are for all processes.
    blocks: usize,
    held: BTreeMap<usize, (Claim, UnixDatagram)>,
    used: usize,
    /// When a search last found no free block, for a nearest NIC and for a spare one.
    full_at: [Option<Instant>; 2],
}

impl Account {
    /// A spare NIC gets only the lower half, and the nearest takes from the upper half first.
    fn claim_block(&mut self, is_spare: bool) -> bool {
        let full_at = &mut self.full_at[usize::from(is_spare)];
        if full_at.is_some_and(|at| at.elapsed() < FULL_FOR) {
            return false;
        }
        let bind = |block| {
            let name = SocketAddr::from_abstract_name(format!("slingrail/{}/{block}", self.nic));
            let (_delay, socket) = (fork::delay(), UnixDatagram::bind_addr(&name.ok()?).ok()?);
            Some((block, (Claim::new(socket.as_raw_fd()), socket)))
        };
        let claimed =
            (0..if is_spare { self.blocks / 2 } else { self.blocks }).rev().find_map(bind);
        *full_at = claimed.is_none().then(Instant::now);
        claimed.map(|(block, socket)| self.held.insert(block, socket)).is_some()
    }

    fn cover(&mut self, count: usize, is_spare: bool) -> bool {
        while self.used + count > self.held.len() * BLOCK {
            if !self.claim_block(is_spare) {
                return false;
            }
        }
        true
    }

    fn give(&mut self, count: usize) {
        self.used -= count;
        while self.held.len() > self.used.div_ceil(BLOCK) {
            fork::delayed(|| drop(self.held.pop_first()));
            self.full_at = [None; 2];
        }
    }
}

/// One rail's list entries, which are returned on drop.
pub(crate) struct ListEntries {
    account: Arc<Mutex<Account>>,
    taken: Mutex<usize>,
}

impl ListEntries {
    /// `nic` names the NIC in every process, and a job has `limit` entries there. A quarter of them is
    /// left to MPI and RCCL, and to the receives of engines that start when the rest is taken.
    pub fn new(nic: String, limit: usize) -> Self {
        let mut accounts = lock(ACCOUNTS.get());
        let account = accounts.get(&nic).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (blocks, (held, used, full_at)) = (limit / 4 * 3 / BLOCK, Default::default());
            Arc::new(Mutex::new(Account { nic: nic.clone(), blocks, held, used, full_at }))
        });
        accounts.insert(nic, Arc::downgrade(&account));
        Self { account, taken: Mutex::new(0) }
    }

    /// Takes entries even beyond the quota, for essentials such as receives.
    pub fn take_anyway(&self, count: usize) {
        let mut account = lock(&self.account);
        account.cover(count, false);
        account.used += count;
        *lock(&self.taken) += count;
    }

    /// Takes one entry, if one is free. `is_spare` means that the memory has a nearer NIC.
    pub fn take(&self, is_spare: bool) -> bool {
        let mut account = lock(&self.account);
        let has_room = account.cover(1, is_spare);
        account.used += usize::from(has_room);
        *lock(&self.taken) += usize::from(has_room);
        has_room
    }

    pub fn give(&self) {
        lock(&self.account).give(1);
        *lock(&self.taken) -= 1;
    }
}

impl Drop for ListEntries {
    fn drop(&mut self) {
        lock(&self.account).give(*lock(&self.taken));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Accounts on one NIC, as if each were in its own process.
    fn processes<const N: usize>() -> [ListEntries; N] {
        let nic = crate::sys::process::random().to_string();
        [(); N].map(|()| {
            lock(ACCOUNTS.get()).remove(&nic);
            ListEntries::new(nic.clone(), 16 * BLOCK)
        })
    }

    fn take_all(entries: &ListEntries, is_spare: bool) -> usize {
        (0..).take_while(|_| entries.take(is_spare)).count()
    }

    #[test]
    fn processes_share_three_quarters_and_spare_nics_get_half_of_that() {
        let [first, second, late] = processes();
        first.take_anyway(28);
        assert_eq!(take_all(&first, true), 7 * BLOCK - 28);
        assert_eq!([take_all(&second, true), take_all(&second, false)], [0, 5 * BLOCK]);
        late.take_anyway(100);
        assert_eq!(take_all(&late, false), 0);
    }

    #[test]
    fn what_is_given_back_or_left_behind_goes_to_the_others() {
        let [first, second, third] = processes();
        assert_eq!(take_all(&first, false), 12 * BLOCK);
        (0..2 * BLOCK + 1).for_each(|_| first.give());
        assert_eq!(take_all(&second, false), 2 * BLOCK);
        drop(first);
        assert_eq!(take_all(&third, false), 10 * BLOCK);
    }
}
