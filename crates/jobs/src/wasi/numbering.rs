//! Inode numbers and `fd_readdir` cookies, as one run of one program sees them.
//!
//! The tree's own numbers count the files of all parties and programs, so they would reveal files
//! that the program may not see. The numbers here depend only on what the program has seen and
//! done.

use std::collections::HashMap;

use crate::files::{Folder, NodeId};

/// Numbers the nodes in the order in which the program first sees them.
#[derive(Default)]
pub(super) struct Inodes(HashMap<NodeId, u64>);

/// Numbers the entries that the program could see when it first listed a folder, followed by those
/// that it has created since. The default leaves the folder's own numbers unchanged.
#[derive(Default)]
pub(super) struct Cookies {
    /// The folder's own numbers for the entries that were visible at first, in ascending order.
    seen: Vec<u64>,
    /// The folder's own number for the first entry that was created afterwards.
    first_new: u64,
}

impl Inodes {
    pub fn of(&mut self, id: NodeId) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(id).or_insert(next)
    }
}

impl Cookies {
    /// `is_listed` tells which names the program may see.
    pub fn new(folder: &Folder, is_listed: impl Fn(&str) -> bool) -> Self {
        let listed = folder.entries(0).filter(|(_, name, _)| is_listed(name));
        Self { seen: listed.map(|entry| entry.0).collect(), first_new: folder.next_number() }
    }

    /// Converts the folder's own number for an entry to the program's.
    pub fn position(&self, number: u64) -> u64 {
        self.seen.partition_point(|&seen| seen < number) as u64
            + number.saturating_sub(self.first_new)
    }

    /// The inverse of [`Self::position`].
    pub fn number(&self, position: u64) -> u64 {
        match position.checked_sub(self.seen.len() as u64) {
            Some(new) => self.first_new.saturating_add(new),
            None => self.seen[position as usize],
        }
    }
}
