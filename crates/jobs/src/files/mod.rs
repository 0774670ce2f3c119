//! A job's file system. It lives in the enclave's memory, and a read or a write is a single copy.

mod access;
mod blocks;
mod errno;
#[cfg(test)]
mod tests;
mod tree;

use std::io::{self, IoSliceMut, Write};
use std::sync::{Arc, Mutex};

pub use access::{Access, OpenOptions, Resolved};
use cloister_vault::{Blob, BlobStatus};
pub use errno::Errno;
pub use tree::{Account, Folder, Node, NodeData, NodeId, Quota, Tree};

use crate::lock;

pub type Files = Arc<Mutex<Tree>>;

/// An open file, for native modules. Writing appends.
pub struct Handle {
    files: Files,
    id: NodeId,
}

impl Handle {
    /// Takes over one reference to the node, which is released on drop.
    pub fn new(files: &Files, id: NodeId) -> Self {
        Self { files: files.clone(), id }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.files).release(self.id);
    }
}

impl Blob for Handle {
    fn status(&self) -> io::Result<BlobStatus> {
        Ok(BlobStatus { len: lock(&self.files)[self.id].len(), stamp: 0 })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let tree = lock(&self.files);
        parts
            .iter_mut()
            .try_fold(0, |done, part| Ok(done + tree.read(self.id, offset + done as u64, part)?))
    }
}

impl Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut tree = lock(&self.files);
        let end = tree[self.id].len();
        tree.write(self.id, end, bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
